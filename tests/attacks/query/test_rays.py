import pytest
import torch

from blackbox_audit.attacks.query.rays import run_rays_attack


def build_linear_problem(image_count=4, size=4):
    """The L-infinity distance to the decision hyperplane is the margin divided by the L1 norm of the weights."""
    weights = torch.randn(size * size, generator=torch.Generator().manual_seed(0))
    images = 0.5 + torch.randn(image_count, 1, size, size, generator=torch.Generator().manual_seed(1)) / 100
    offset = 0.5 * weights.sum() + 0.1 * weights.abs().sum()
    distances = (offset - images.flatten(1) @ weights) / weights.abs().sum()
    return (lambda batch: (batch.flatten(1) @ weights > offset).long()), images, distances


def run_reference_rays(query_oracle, image, eps, budget):
    """Algorithms 2 and 3 of the paper as sequential loops. Returns the query images in order."""
    size, query_images = image.numel(), []

    def is_misclassified(signs, radius):
        query_images.append((image + radius * signs.view_as(image)).clamp(0, 1))
        return query_oracle(query_images[-1][None]).item() == 1

    def iterate_blocks():
        for level in range(5):
            yield from (slice(start, start + size // 2**level) for start in range(0, size, size // 2**level))

    best_signs, radius = torch.ones(size), 1.0
    for block in iterate_blocks():
        signs = best_signs.clone()
        signs[block] *= -1
        if is_misclassified(signs, radius):
            best_signs, lower_bound = signs, 0.0
            while radius - lower_bound > 1e-3 / size**0.5 and radius > eps:
                midpoint = (lower_bound + radius) / 2
                lower_bound, radius = (
                    (lower_bound, midpoint) if is_misclassified(best_signs, midpoint) else (midpoint, radius)
                )
        if radius <= eps:
            break
    return torch.stack(query_images[:budget])


def test_batched_queries_match_the_sequential_reference():
    query_oracle, images, _ = build_linear_problem()
    batches = []
    run_rays_attack(
        lambda batch: batches.append(batch) or query_oracle(batch), images, torch.zeros(4).long(), eps=0.01, queries=60
    )
    for index, image in enumerate(images):
        torch.testing.assert_close(torch.stack(batches)[:, index], run_reference_rays(query_oracle, image, 0.01, 60))


@pytest.mark.parametrize(("eps_ratio", "is_success"), [(1.02, True), (0.98, False)])
def test_attack_succeeds_exactly_when_the_boundary_is_within_eps(eps_ratio, is_success):
    query_oracle, images, distances = build_linear_problem(image_count=1)
    eps = eps_ratio * distances.item()
    result = run_rays_attack(query_oracle, images, torch.zeros(1).long(), eps, queries=400)
    assert query_oracle(result.adversarial).item() == is_success
    assert (result.queries.item() < 400) == is_success
    assert (result.adversarial - images).abs().max() <= eps + 1e-6


def test_rejection_is_neither_a_success_nor_an_initial_direction():
    images = torch.rand(3, 1, 4, 4)
    result = run_rays_attack(
        lambda batch: torch.full((len(batch),), -1), images, torch.zeros(3).long(), eps=0.1, queries=50
    )
    assert result.started.tolist() == [False] * 3
    assert result.queries.tolist() == [50] * 3
