import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import CenterCrop, Compose, PILToTensor, Resize

from blackbox_audit.data import limits
from blackbox_audit.data.custom import load_custom_dataset
from blackbox_audit.data.image_directories import list_image_files
from blackbox_audit.errors import AuditError

pytestmark = pytest.mark.filterwarnings("error")

CLASS_NAMES = ("10", "9", "Zebra", "fig tree", "été")


def encode_png(shape, bit_depth=8, scanlines=b""):
    """An RGB PNG written chunk by chunk, since Pillow writes neither 16-bit color nor a header alone."""
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", shape[1], shape[0], bit_depth, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(scanlines),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in (*chunks, b"IEND")
    )


def write_dataset(dataset_root, grayscale=False):
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        for name in CLASS_NAMES:
            (dataset_root / split / name).mkdir(parents=True)
            for stem in ("f", "é 1"):
                palette = generator.integers(0, 256, 8 if grayscale else (8, 3), dtype=np.uint8)
                Image.fromarray(palette[generator.integers(0, 8, (16, 24))]).save(
                    dataset_root / split / name / f"{stem}.png"
                )
    return dataset_root


@pytest.fixture
def dataset_root(tmp_path):
    return write_dataset(tmp_path / "dataset")


def test_images_and_labels_match_torchvision_imagefolder(dataset_root):
    (dataset_root / "test/9/more").mkdir()
    shutil.copy(dataset_root / "train/9/f.png", dataset_root / "test/9/more/a.png")
    dataset = load_custom_dataset(dataset_root)
    for split in ("train", "test"):
        reference = ImageFolder(dataset_root / split, PILToTensor())
        assert dataset.class_names == tuple(reference.classes) == CLASS_NAMES
        assert torch.equal(getattr(dataset, f"{split}_images"), torch.stack([image for image, _ in reference]))
        assert getattr(dataset, f"{split}_labels").tolist() == reference.targets
        assert [str(path) for path in list_image_files(dataset_root / split)[0]] == [
            path for path, _ in reference.samples
        ]


def test_digest_is_invariant_to_unicode_form_case_and_system_files(dataset_root):
    expected = load_custom_dataset(dataset_root)
    for path in sorted((dataset_root / "test").rglob("*"), reverse=True):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name).replace(".png", ".PNG")))
    for directory in (dataset_root, dataset_root / "train", dataset_root / "train/9"):
        for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._f.png", ".ipynb_checkpoints/f.png", "__MACOSX/f.png"):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(b"metadata")
    (dataset_root / "train/9/loop").symlink_to(dataset_root / "train/9")
    (dataset_root / "train").rename(dataset_root / "Train")
    actual = load_custom_dataset(dataset_root)
    assert (actual.digest, actual.class_names) == (expected.digest, CLASS_NAMES)


def save_with_alpha(image, path):
    image.putalpha(128)
    image.save(path)


def save_with_palette(image, path):
    palette, indices = np.unique(np.asarray(image.convert("RGB")).reshape(-1, 3), axis=0, return_inverse=True)
    palette_image = Image.fromarray(indices.reshape(16, 24).astype(np.uint8))
    palette_image.putpalette(palette.tobytes())
    palette_image.save(path, transparency=bytes([0, 100, 200]))


def save_as_16_bit(image, path):
    values = np.asarray(image).astype(np.uint16) * 257
    if image.mode == "L":
        Image.fromarray(values).save(path)
    else:
        path.write_bytes(encode_png(values.shape, 16, b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)))


def save_with_exif_rotation(image, path, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise for display.
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **options)


ENCODERS = {
    "alpha": save_with_alpha,
    "rgba": lambda image, path: image.convert("RGBA").save(path),
    "palette": save_with_palette,
    "16 bits": save_as_16_bit,
    "exif": save_with_exif_rotation,
    "tiff exif": lambda image, path: save_with_exif_rotation(image, path, format="TIFF"),
    "bmp": lambda image, path: image.save(path, format="BMP"),
}


@pytest.mark.parametrize("grayscale", [False, True], ids=["rgb", "grayscale"])
@pytest.mark.parametrize("encoding", ENCODERS)
def test_digest_is_invariant_to_file_encoding(tmp_path, encoding, grayscale):
    expected = load_custom_dataset(write_dataset(tmp_path, grayscale))
    assert expected.image_shape == (1 if grayscale else 3, 16, 24)
    for pattern in ("f.png", "*1.png"):
        for path in list(tmp_path.rglob(pattern)):
            with Image.open(path) as image:
                pixels = np.asarray(image)
            ENCODERS[encoding](Image.fromarray(pixels), path)
        assert load_custom_dataset(tmp_path).digest == expected.digest


def test_jpeg_exif_orientation_is_applied(dataset_root):
    expected_pixels = np.zeros((16, 24), np.uint8)
    expected_pixels[:8, :8] = 255
    save_with_exif_rotation(Image.fromarray(expected_pixels), dataset_root / "train/10/a.JPG", quality=100)
    assert np.array_equal(load_custom_dataset(dataset_root).train_images[0], [expected_pixels] * 3)


def create_constant_image_writer(height, width, mode="RGB", color=0):
    return lambda path: Image.new(mode, (width, height), color).save(path)


@pytest.mark.parametrize(
    ("name", "modify_path", "message"),
    [
        ("train/10/a.png", create_constant_image_writer(20, 24), "one size, but .*a.png is 20x24.*dataset.image_size"),
        ("test/9/f.png", create_constant_image_writer(24, 16), "one size, but .*f.png is 24x16"),
        ("test/9/f.png", create_constant_image_writer(15, 24), "16 to 1,024"),
        ("test/9/f.png", lambda path: path.write_bytes(encode_png((10_000, 10_000))), "16 to 1,024"),
        ("test/9/f.png", lambda path: path.write_bytes(encode_png((60_000, 60_000))), "exceeds limit"),
        ("test/9/f.png", lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        ("test/9/f.png", lambda path: path.write_bytes(b""), "Cannot read"),
        ("test/9/g.png", lambda path: path.symlink_to("missing.png"), "Cannot read"),
        ("test/9/g.tif", create_constant_image_writer(16, 24, "F"), "floats"),
        ("test/9/g.tif", create_constant_image_writer(16, 24, "I", -5), "from -5"),
        ("test/unlabeled.png", create_constant_image_writer(16, 24), "not in a class directory"),
        ("test/Zebra", shutil.rmtree, "is missing"),
        ("train/Zebra", shutil.rmtree, "is missing"),
        ("test/Zebra", lambda path: [file.unlink() for file in path.iterdir()], "has no images"),
    ],
)
def test_error_names_the_file_or_directory(dataset_root, name, modify_path, message):
    modify_path(dataset_root / name)
    with pytest.raises(AuditError, match=message) as error_info:
        load_custom_dataset(dataset_root)
    assert str(dataset_root / name) in str(error_info.value)


def test_missing_split_error_lists_the_directory_entries(dataset_root):
    (dataset_root / "test").rename(dataset_root / "other")
    with pytest.raises(AuditError, match=r"contains other, train\. .*test/<class>/"):
        load_custom_dataset(dataset_root)


def test_12_bit_values_in_16_bit_files_are_rejected(dataset_root):
    for path in dataset_root.rglob("*.png"):
        Image.fromarray(np.full((16, 24), 4095, np.uint16)).save(path)
    with pytest.raises(AuditError, match="at most 12 bits"):
        load_custom_dataset(dataset_root)


@pytest.mark.parametrize(
    ("limit_name", "limit_value", "message"),
    [
        ("MAX_IMAGE_COUNT", 10, "image count exceeds"),
        ("MAX_BYTE_COUNT", 10 * 3 * 16 * 24, "GiB"),
        ("MAX_CLASS_COUNT", 5, "classes, got 5"),
    ],
)
def test_limits_are_exact_and_checked_before_decoding(dataset_root, monkeypatch, limit_name, limit_value, message):
    monkeypatch.setattr(limits, limit_name, limit_value)
    assert len(load_custom_dataset(dataset_root).train_images) == 10
    monkeypatch.setattr(limits, limit_name, limit_value - 1)
    for path in dataset_root.rglob("*.png"):
        path.write_bytes(encode_png((16, 24)))
    with pytest.raises(AuditError, match=message):
        load_custom_dataset(dataset_root)


@pytest.mark.parametrize("name", ["val", "Valid", "validation", "testing"])
def test_validation_directory_replaces_a_missing_or_unlabeled_test_directory(dataset_root, name):
    expected_digest = load_custom_dataset(dataset_root).digest
    (dataset_root / "test").rename(dataset_root / name)
    assert load_custom_dataset(dataset_root).digest == expected_digest
    shutil.copytree(dataset_root / "train/9", dataset_root / "test")
    assert load_custom_dataset(dataset_root).digest == expected_digest


def test_test_directory_takes_precedence_over_val(dataset_root):
    expected_digest = load_custom_dataset(dataset_root).digest
    shutil.copytree(dataset_root / "train", dataset_root / "val")
    assert load_custom_dataset(dataset_root).digest == expected_digest


def test_image_size_matches_imagefolder_with_the_evaluation_transform(dataset_root):
    generator = np.random.default_rng(1)
    for name, mode, size in (("a.JPEG", "CMYK", (75, 50)), ("b.jpg", "L", (33, 1200)), ("c.webp", "RGB", (9, 12))):
        Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)).convert(mode).save(
            dataset_root / "test/9" / name
        )
    reference = ImageFolder(dataset_root / "test", Compose([Resize(20), CenterCrop(20), PILToTensor()]))
    assert torch.equal(
        load_custom_dataset(dataset_root, (20, 20)).test_images, torch.stack([image for image, _ in reference])
    )
