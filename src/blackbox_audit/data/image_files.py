"""Decoding of image files into tensors, independent of file format and pixel mode."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from blackbox_audit.data import limits
from blackbox_audit.data.pil_images import convert_pil_image, is_16_bit_mode, is_grayscale_mode
from blackbox_audit.data.resize import ImageSize, resize_image
from blackbox_audit.errors import AuditError

# HEIC requires a Pillow plugin. It is listed so that such files raise an error instead of being skipped.
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic"),
    *(".pbm", ".pgm", ".ppm"),
}


def read_images(files_by_split: dict[Path, list[Path]], image_size: ImageSize | None) -> list[Tensor]:
    """The files of each split directory as uint8 (N, C, H, W). C is 1 if every pixel of every split is gray."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # About metadata, and sizes that are validated here.
        modes = _validate_headers(files_by_split, image_size)
        reference_file = next(iter(files_by_split.values()))[0]
        channel_count = 1 if all(is_grayscale_mode(mode) for mode in modes) else 3
        arrays = [_decode_files(files, reference_file, channel_count, image_size) for files in files_by_split.values()]

    if any(is_16_bit_mode(mode) for mode in modes) and all(array.max() < 16 for array in arrays):
        raise AuditError(
            f"The 16-bit images in {' and '.join(map(str, files_by_split))} use at most 12 bits, so their high bytes "
            "are all below 16. Scale them to [0, 65535], or store them in an .npz file as floats in [0, 1]."
        )
    if channel_count == 3 and all((image == image[0]).all() for array in arrays for image in array):
        arrays = [array[:, :1].copy() for array in arrays]
    return [torch.from_numpy(array) for array in arrays]


def _validate_headers(files_by_split: dict[Path, list[Path]], image_size: ImageSize | None) -> set[str]:
    """Validate the limits and that all sizes are equal, without decoding. Returns the Pillow modes of the files."""
    size_by_file: dict[Path, ImageSize] = {}
    modes = set()
    largest_split = max(files_by_split, key=lambda directory: len(files_by_split[directory]))
    for files in files_by_split.values():
        for path in files:
            with _open_image(path) as image:
                (height, width), mode = image_size or (image.height, image.width), image.mode
            limits.validate_image_size(height, width, str(path))
            image_byte_count = (1 if is_grayscale_mode(mode) else 3) * height * width
            limits.validate_byte_count(len(files_by_split[largest_split]) * image_byte_count, str(largest_split))
            size_by_file[path] = height, width
            modes.add(mode)

    # The EXIF orientation may swap height and width during decoding.
    sorted_sizes = {path: (min(size), max(size)) for path, size in size_by_file.items()}
    ((most_common_size, _),) = Counter(sorted_sizes.values()).most_common(1)
    reference_file = next(path for path, size in sorted_sizes.items() if size == most_common_size)
    for path, size in sorted_sizes.items():
        if size != most_common_size:
            raise _build_size_error(path, size_by_file[path], reference_file, size_by_file[reference_file])
    return modes


def _decode_files(
    files: list[Path], reference_file: Path, channel_count: int, image_size: ImageSize | None
) -> np.ndarray:
    expected_size = _decode_file(reference_file, image_size).shape[1:]
    images = np.empty((len(files), channel_count, *expected_size), np.uint8)
    for index, path in enumerate(files):
        pixels = _decode_file(path, image_size)
        if pixels.shape[1:] != expected_size:
            raise _build_size_error(path, pixels.shape[1:], reference_file, expected_size)
        images[index] = pixels
    return images


def _decode_file(path: Path, image_size: ImageSize | None) -> np.ndarray:
    with _open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        pixels = convert_pil_image(image)
    return resize_image(pixels, image_size)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders have no common exception class.
        raise AuditError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error


def _build_size_error(
    path: Path, size: tuple[int, ...], reference_file: Path, reference_size: tuple[int, ...]
) -> AuditError:
    return AuditError(
        f"All images must have one size, but {path} is {size[0]}x{size[1]} (height x width) and {reference_file} is "
        f"{reference_size[0]}x{reference_size[1]}. Set dataset.image_size to the input size of the model."
    )
