"""Conversion of Pillow images of any mode to uint8 arrays."""

import numpy as np
from PIL import Image


def convert_pil_image(image: Image.Image) -> np.ndarray:
    """uint8 (C, H, W) without alpha. C is 1 for a grayscale mode and 3 otherwise."""
    if is_grayscale_mode(image.mode):
        return np.asarray(_reduce_to_8_bits(image).convert("L"))[None]
    if image.mode == "P":  # A direct conversion to RGB warns if the palette has transparency.
        image = image.convert("RGBA")
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def is_grayscale_mode(mode: str) -> bool:
    return mode in ("1", "L", "LA", "F") or is_16_bit_mode(mode)


def is_16_bit_mode(mode: str) -> bool:
    return mode.startswith("I")


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow keeps the high byte of 16-bit RGB, but clips 16-bit grayscale to 255."""
    if image.mode == "F":
        raise ValueError("its pixels are floats; pass such images as arrays or in an .npz file")
    if not is_16_bit_mode(image.mode):
        return image
    pixels = np.asarray(image)
    if pixels.min() < 0 or pixels.max() > 65535:
        raise ValueError(f"its pixels range from {pixels.min()} to {pixels.max()}, outside [0, 65535]")
    return Image.fromarray((pixels >> 8).astype(np.uint8))
