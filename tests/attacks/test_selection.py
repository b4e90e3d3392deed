import torch

from blackbox_audit import NULL
from blackbox_audit.attacks.selection import CandidateSelector

IMAGES, LABELS, INDICES = torch.zeros(3, 1, 1, 1), torch.zeros(3).long(), torch.arange(3)


def build_candidates(*values):
    return torch.tensor(values).float().view(-1, 1, 1, 1)


def test_first_success_is_kept_and_a_rejection_is_no_success():
    selector = CandidateSelector(lambda images: images.flatten().long(), IMAGES, LABELS, False, False, 10)
    selector.submit_candidates(INDICES, build_candidates(1, NULL, 0.5))
    assert selector.pending_indices.tolist() == [1, 2]
    selector.submit_candidates(selector.pending_indices, build_candidates(2, 0.25), is_default=True)
    selector.submit_candidates(selector.pending_indices, build_candidates(0.75))
    assert selector.result.adversarial.flatten().tolist() == [1, 2, 0.25]
    assert selector.result.first_predictions.tolist() == [1, 2, 0]
    assert selector.result.scoring_queries.tolist() == [1, 2, 3]


def test_randomized_defense_confirms_a_reliable_candidate_and_not_a_chance_success():
    generator, image_count = torch.Generator().manual_seed(0), 200
    images, labels = torch.zeros(image_count, 1, 1, 1), torch.zeros(image_count).long()

    def sample_labels(probabilities):
        return torch.bernoulli(probabilities.flatten(), generator=generator).long()

    selector = CandidateSelector(sample_labels, images, labels, False, True, 100)
    for probability in (0.3, 0.998):
        indices = selector.pending_indices
        assert len(indices) == image_count
        selector.submit_candidates(indices, images + probability)
    assert selector.result.solved.float().mean() > 0.95
