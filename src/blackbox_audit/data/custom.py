"""Detection of the layout at `dataset.root` for `dataset=custom`."""

from dataclasses import replace
from pathlib import Path

from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.image_directories import is_hidden, list_subdirectories, load_image_directories
from blackbox_audit.data.npz import load_npz
from blackbox_audit.data.resize import ImageSize
from blackbox_audit.errors import AuditError

# In order of precedence.
TRAIN_DIRECTORY_NAMES = ("train", "training")
TEST_DIRECTORY_NAMES = ("test", "testing", "val", "valid", "validation")
EXPECTED_LAYOUT = "Expected a directory with train/<class>/ and test/<class>/ (or val/<class>/), or one .npz file."


def load_custom_dataset(root: Path, image_size: ImageSize | None = None) -> Dataset:
    root = Path(root).expanduser()
    try:
        return _load_root(root, image_size)
    except OSError as error:
        raise AuditError(f"Cannot read the dataset at {root} ({error}).") from error
    except MemoryError as error:
        raise AuditError(f"The dataset at {root} does not fit in memory. Use a subset.") from error


def _load_root(root: Path, image_size: ImageSize | None) -> Dataset:
    if not root.exists():
        raise AuditError(f"{root.absolute()} does not exist. {EXPECTED_LAYOUT}")
    if not root.is_dir():
        return load_npz(root, image_size)

    train_directory = _find_split_directory(root, TRAIN_DIRECTORY_NAMES)
    test_directory = _find_split_directory(root, TEST_DIRECTORY_NAMES)
    if train_directory and test_directory:
        return replace(load_image_directories(train_directory, test_directory, image_size), owns_test_images=True)
    entries = sorted(path for path in root.iterdir() if not is_hidden(path.name))
    npz_files = [path for path in entries if path.suffix.lower() == ".npz"]
    if len(npz_files) == 1:
        return load_npz(npz_files[0], image_size)
    entry_names = ", ".join(path.name for path in entries[:10]) or "nothing"
    raise AuditError(f"{root} contains {entry_names}{', ...' if len(entries) > 10 else ''}. {EXPECTED_LAYOUT}")


def _find_split_directory(root: Path, directory_names: tuple[str, ...]) -> Path | None:
    """A directory with class subdirectories takes precedence: the test/ of ImageNet and of Kaggle is unlabeled."""
    directory_by_name = {path.name.lower(): path for path in list_subdirectories(root)}
    candidates = [directory_by_name[name] for name in directory_names if name in directory_by_name]
    return max(candidates, key=lambda directory: len(list_subdirectories(directory)) > 1, default=None)
