import pytest
import torch
from torch import nn

from blackbox_audit.adversaries.jacobian import augment_with_jacobian
from tests.attacks.cases import build_linear_case, get_trained_cnn_case, use_seed, use_thread_count


@pytest.mark.parametrize("step", [0.1, -0.1])
@pytest.mark.parametrize("image_count", [1, 101])
def test_perturbation_is_step_times_the_sign_of_the_label_weights(step, image_count):
    model, images, _ = build_linear_case(image_count, size=28)  # 101 images make batches of unequal size
    labels, original_images = torch.arange(image_count) % 4, images.clone()
    with use_thread_count(2):
        augmented_images = augment_with_jacobian(nn.Sequential(nn.Dropout(), model), images, labels, step, clip=False)
    assert torch.equal(images, original_images)
    assert torch.equal(augmented_images, images + step * model[1].weight[labels].sign().view_as(images))


def test_clip_controls_clamping_and_out_of_range_inputs_are_accepted():
    model, images, labels = build_linear_case()
    images = 8 * images - 3.5
    unclipped_images, clipped_images = (
        augment_with_jacobian(model, images, labels, 0.1, clip) for clip in (False, True)
    )
    assert unclipped_images.min() < 0 < 1 < unclipped_images.max()
    assert torch.equal(clipped_images, unclipped_images.clamp(0, 1))


def test_gradient_matches_the_label_row_of_the_full_jacobian():
    model, images, _ = get_trained_cnn_case()
    with use_seed():
        images, labels = images[:8], torch.randint(10, (8,))
    jacobian = torch.autograd.functional.jacobian(lambda batch: model(batch).sum(0), images)
    expected = images + 0.1 * jacobian[labels, torch.arange(8)].sign()
    assert (augment_with_jacobian(model, images, labels, 0.1, clip=False) == expected).float().mean() > 0.99
