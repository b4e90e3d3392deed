"""Limits on user data. Each is validated from a shape alone, before any large array is read."""

from blackbox_audit.errors import AuditError

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024
MIN_CLASS_COUNT, MAX_CLASS_COUNT = 2, 1_000
MAX_IMAGE_COUNT = 2_000_000  # Per split, as is MAX_BYTE_COUNT.
MAX_BYTE_COUNT = 32 * 2**30


def validate_image_size(height: int, width: int, source_name: str) -> None:
    if not (MIN_IMAGE_SIZE <= height <= MAX_IMAGE_SIZE and MIN_IMAGE_SIZE <= width <= MAX_IMAGE_SIZE):
        raise AuditError(
            f"{source_name}: image height and width must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE:,} pixels, "
            f"got {height}x{width}. Set dataset.image_size to a size in that range to resize the images."
        )


def validate_class_count(class_count: int, source_name: str) -> None:
    if not MIN_CLASS_COUNT <= class_count <= MAX_CLASS_COUNT:
        raise AuditError(
            f"{source_name}: expected {MIN_CLASS_COUNT} to {MAX_CLASS_COUNT:,} classes, got {class_count:,}."
        )


def validate_image_count(image_count: int, source_name: str) -> None:
    if image_count < 1:
        raise AuditError(f"{source_name}: there are no images.")
    if image_count > MAX_IMAGE_COUNT:
        raise AuditError(f"{source_name}: the image count exceeds the limit of {MAX_IMAGE_COUNT:,}. Use a subset.")


def validate_byte_count(byte_count: int, source_name: str) -> None:
    if byte_count > MAX_BYTE_COUNT:
        raise AuditError(
            f"{source_name}: the data requires {byte_count / 2**30:,.1f} GiB of memory, and the limit is "
            f"{MAX_BYTE_COUNT / 2**30:g} GiB. Use a subset."
        )
