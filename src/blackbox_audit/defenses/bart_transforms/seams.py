"""Batched seam carving (Avidan and Shamir 2007), with a separate seam count per image."""

from itertools import pairwise

import torch
from kornia.color import rgb_to_grayscale
from kornia.filters import sobel
from torch import Tensor

LUMINANCE_WEIGHTS = (0.2125, 0.7154, 0.0721)


def remove_vertical_seams(images: Tensor, seam_counts: Tensor, padding_row_counts: Tensor) -> Tensor:
    """Remove `seam_counts` (N,) minimum-energy seams in sequence, ignoring the last `padding_row_counts` (N,) rows.

    The shape is unchanged: the remaining pixels shift left, and the last `seam_counts` columns are undefined.
    """
    _, _, height, width = images.shape
    column_indices = torch.arange(width, device=images.device, dtype=torch.int16)[:, None]
    seam_counts, order = seam_counts.sort(descending=True)
    # The batch is the last axis, so that one vector operation processes a row of every image.
    energy = _compute_energy(images, padding_row_counts).index_select(0, order).permute(1, 2, 0).contiguous()
    seams = []
    for removed_count in range(int(seam_counts[0])):
        energy = energy[:, :, : int((seam_counts > removed_count).sum())]
        seams.append(find_minimum_seam(energy)[:, None].to(column_indices.dtype))
        shift_mask = (column_indices[: width - removed_count - 1] - seams[-1] + 1).clamp_(0, 1).to(energy.dtype)
        energy = energy[:, :-1].lerp(energy[:, 1:], shift_mask)

    # Reinserting the seams in reverse order gives the source column of each remaining pixel.
    source_columns = column_indices.repeat(height, 1, len(images))
    for seam in reversed(seams):
        carved_columns = source_columns[:, :, : seam.shape[2]]
        carved_columns += (carved_columns - seam + 1).clamp_(0, 1)
    source_columns = source_columns.clamp_(max=width - 1).permute(2, 0, 1).index_select(0, order.argsort())
    return images.gather(3, source_columns[:, None].long().expand(images.shape))


def find_minimum_seam(energy: Tensor) -> Tensor:
    """Return the columns (H, N) of the minimum-cost vertical path in `energy` (H, W, N), excluding the borders."""
    cost = energy.clone(memory_format=torch.contiguous_format)
    cost[:, 0] = cost[:, -1] = torch.inf
    for (left, center, right), (_, row, _) in pairwise(zip(cost[:, :-2], cost[:, 1:-1], cost[:, 2:], strict=True)):
        row += torch.minimum(left, center).clamp_(max=right)

    column_steps = torch.tensor([[-1], [0], [1]], device=energy.device)
    *upper_rows, last_row = cost
    seam = [last_row.min(dim=0, keepdim=True).indices]
    for row in reversed(upper_rows):
        candidate_columns = seam[-1] + column_steps
        seam.append(candidate_columns[:1] + row.gather(0, candidate_columns).min(dim=0, keepdim=True).indices)
    return torch.cat(seam[::-1])


def _compute_energy(images: Tensor, padding_row_counts: Tensor) -> Tensor:
    """Return the Sobel magnitude (N, H, W), set to zero in the first and last valid row and in the padding rows."""
    grayscale_images = (
        rgb_to_grayscale(images, images.new_tensor(LUMINANCE_WEIGHTS)) if images.shape[1] == 3 else images
    )
    row_indices = torch.arange(images.shape[2], device=images.device)
    is_interior = (row_indices > 0) & (row_indices < len(row_indices) - 1 - padding_row_counts[:, None])
    return sobel(grayscale_images.contiguous(), eps=0)[:, 0] * is_interior[:, :, None]
