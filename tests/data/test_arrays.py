import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit.data.arrays import build_dataset_from_arrays
from blackbox_audit.data.images import convert_images
from blackbox_audit.data.labels import convert_labels
from blackbox_audit.errors import AuditError

pytestmark = pytest.mark.filterwarnings("error")

RGB_IMAGES = np.random.default_rng(0).integers(0, 256, (4, 3, 16, 20), dtype=np.uint8)
GRAY_IMAGES = RGB_IMAGES[:, :1].copy()
LABELS = [2, 0, 1, 2]


def create_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


CONVERSIONS = {
    "tensor": torch.from_numpy,
    "list of tensors": lambda x: list(torch.from_numpy(x)),
    "NHWC": lambda x: x.transpose(0, 2, 3, 1).copy(),
    "read-only": create_read_only_copy,
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "negative channel stride": lambda x: x[:, ::-1].copy()[:, ::-1],
    "fortran": np.asfortranarray,
    "int64": lambda x: x.astype(np.int64),
    "big-endian": lambda x: x.astype(">u2"),
}


@pytest.mark.parametrize("expected", [RGB_IMAGES, GRAY_IMAGES], ids=["rgb", "grayscale"])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_array_layouts_convert_to_the_same_tensor(conversion, expected):
    images = convert_images(CONVERSIONS[conversion](expected), "x")
    assert images.dtype == torch.uint8
    assert np.array_equal(images, expected)
    assert images.stride() == torch.empty(expected.shape).stride()


def test_channel_axis_is_added_and_alpha_is_dropped():
    rgba = np.concatenate([RGB_IMAGES, GRAY_IMAGES], axis=1)
    assert np.array_equal(convert_images(GRAY_IMAGES[:, 0], "x"), GRAY_IMAGES)
    assert np.array_equal(convert_images(rgba, "x"), RGB_IMAGES)
    assert np.array_equal(convert_images(rgba.transpose(0, 2, 3, 1), "x"), RGB_IMAGES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_off_grid_floats_convert_to_float32_without_mutating_the_input(dtype):
    input_images = torch.from_numpy(RGB_IMAGES / 300).to(dtype).requires_grad_()
    original_images = input_images.detach().clone()
    images = convert_images(input_images, "x")
    assert images.dtype == torch.float32
    assert not images.requires_grad
    assert torch.equal(images, original_images.float())
    assert torch.equal(input_images, original_images)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RGB_IMAGES.astype(np.float32), r"\[0, 1\].*floats from 0.0 to 255.0"),
        (RGB_IMAGES / 127.5 - 1, r"\[0, 1\].*floats from -1.0 to 1.0"),
        (np.where(RGB_IMAGES == 7, np.nan, 0.5), "NaN"),
        (np.where(RGB_IMAGES == 7, np.inf, 0.5), "0.5 to inf"),
        (RGB_IMAGES.astype(np.uint16) * 257, "integers from 0 to 65535"),
        (RGB_IMAGES.astype(np.int8), "integers from -128 to 127"),
        (RGB_IMAGES > 0, "booleans"),
        (RGB_IMAGES.reshape(4, -1), r"shape is \(4, 960\)"),
        (RGB_IMAGES[:, :2], "1, 3 or 4 channels"),
        (RGB_IMAGES[:0], "no images"),
        (RGB_IMAGES[:, :, :15], "got 15x20"),
        (np.zeros((1, 16, 1025, 3), np.uint8), "got 16x1025.*dataset.image_size"),
        ([RGB_IMAGES[0], GRAY_IMAGES[0]], "one size"),
        ("images.npy", "text"),
        (None, "object"),
        (np.broadcast_to(np.uint8(0), (2_000_001, 16, 16)), "2,000,000"),
        (torch.zeros(1).expand(400_000, 3, 224, 224), "56.1 GiB.*32 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_images_error_names_the_argument(values, message):
    with pytest.raises(AuditError, match=f"^my images: .*{message}"):
        convert_images(values, "my images")


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.sampled_from([1, 3]), st.integers(1, 4), st.integers(16, 224), st.integers(16, 224))
def test_channel_axis_is_detected_for_any_image_size(channel_count, image_count, height, width):
    expected = np.random.default_rng(0).integers(0, 256, (image_count, channel_count, height, width), dtype=np.uint8)
    assert np.array_equal(convert_images(expected, "x"), expected)
    assert np.array_equal(convert_images(expected.transpose(0, 2, 3, 1), "x"), expected)


@pytest.mark.parametrize(
    "values",
    [
        LABELS,
        torch.tensor(LABELS, dtype=torch.uint8),
        np.array(LABELS, np.int8)[:, None],
        np.array(LABELS, np.float16),
        np.array(LABELS[::-1])[::-1],
        np.eye(3)[LABELS],
        np.eye(3, dtype=bool)[LABELS],
    ],
)
def test_label_formats_convert_to_int64(values):
    labels = convert_labels(values, 4, "y")
    assert labels.dtype == torch.int64
    assert labels.tolist() == LABELS


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1, 2], r"4 images.*\(3,\)"),
        ([0, 1.5, 2, 0], "index 1 is 1.5"),
        ([0, 1, -1, 0], "index 2 is -1"),
        ([0, 1, 2, np.nan], "index 3 is nan"),
        ([0, 1, 2, 1000], "0 to 999"),
        (["cat", "dog", "cat", "dog"], "text"),
        (np.full((4, 2), 0.5), "one-hot"),
        ([[1, 0], [0, 1], [1, 1], [1, 0]], "row 2.*multi-label"),
        (np.zeros((4, 0)), "shape"),
    ],
)
def test_invalid_labels_error_names_the_argument(values, message):
    with pytest.raises(AuditError, match=f"^y: .*{message}"):
        convert_labels(values, 4, "y")


def test_class_count_is_derived_from_labels_num_classes_or_class_names():
    dataset = build_dataset_from_arrays(RGB_IMAGES, None, RGB_IMAGES, [3, 0, 0, 3])
    assert dataset.class_names == ("0", "1", "2", "3")
    assert dataset.train_labels is None
    assert dataset.test_labels.tolist() == [3, 0, 0, 3]
    assert build_dataset_from_arrays(RGB_IMAGES, [0, 0, 0, 5], RGB_IMAGES, LABELS).num_classes == 6
    assert build_dataset_from_arrays(RGB_IMAGES, None, RGB_IMAGES, LABELS, np.int64(7)).num_classes == 7
    assert build_dataset_from_arrays(
        RGB_IMAGES, None, RGB_IMAGES, LABELS, class_names=list("abcd")
    ).class_names == tuple("abcd")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attacker_images": GRAY_IMAGES}, r"attacker_images and test_images.*\(1, 16, 20\) and \(3, 16, 20\)"),
        ({"attacker_labels": [0]}, "attacker_labels"),
        ({"test_labels": [0, 0, 0, 0]}, "test_labels.*classes, got 1"),
        ({"num_classes": 2}, "test_labels has the label 2, but num_classes"),
        ({"num_classes": 1001}, "1,000 classes"),
        ({"num_classes": 3.5}, "an integer"),
        ({"class_names": "abc"}, "one name for each class"),
        ({"class_names": ["a", "b"]}, "label 2, but class_names"),
        ({"class_names": ["a", "b", "c"], "num_classes": 4}, "3 names"),
    ],
)
def test_inconsistent_arguments_are_rejected(overrides, message):
    arguments = {
        "attacker_images": RGB_IMAGES,
        "attacker_labels": None,
        "test_images": RGB_IMAGES,
        "test_labels": LABELS,
    }
    with pytest.raises(AuditError, match=message):
        build_dataset_from_arrays(**arguments | overrides)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("source_dtype", [torch.float32, torch.float64])
def test_floats_on_the_8_bit_grid_convert_to_uint8(source_dtype, dtype):
    expected = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    for images in (expected.to(source_dtype) / 255, expected.to(source_dtype) * (1 / 255)):
        converted_images = convert_images(images.to(dtype), "x")
        assert converted_images.dtype == torch.uint8
        assert torch.equal(converted_images, expected)


@pytest.mark.parametrize("offset", [1e-5, 0.5 / 255])
def test_one_off_grid_pixel_in_the_last_batch_preserves_float32(offset):
    images = torch.full((5, 3, 518, 518), 51 / 255)
    assert convert_images(images, "x").unique().tolist() == [51]
    images[-1, -1, -1, -1] += offset
    assert convert_images(images, "x").data_ptr() == images.data_ptr()


def test_image_size_resizes_off_grid_floats_without_quantization():
    images = torch.rand(2, 3, 40, 60, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(images, (20, 30), mode="bilinear", antialias=True)[..., 5:25]
    torch.testing.assert_close(convert_images(images, "x", (20, 20)), expected)
