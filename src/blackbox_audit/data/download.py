"""Download and extraction of dataset archives. A file is moved to its final path only after its checksum matches.

torchvision's download has no timeout, keeps partial files, and overwrites a file that fails its checksum.
"""

import gzip
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import urlopen

from filelock import FileLock
from torchvision.datasets.utils import check_md5
from tqdm import tqdm

from blackbox_audit.errors import AuditError

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Archive:
    """A .gz of one file or a .tar.gz of several. Paths are relative to a torchvision root."""

    url: str
    path: str
    # Checksums of the extracted files, so that a recompressed archive, such as Debian's, is accepted.
    md5_by_member: dict[str, str]

    def is_extracted(self, root: Path) -> bool:
        return all((root / member).is_file() for member in self.md5_by_member)

    def find_local_file(self, root: Path) -> Path | None:
        return next((path for path in (root / self.path, root / Path(self.path).name) if path.is_file()), None)


class _CorruptArchiveError(Exception):
    pass


@contextmanager
def prepare_dataset_root(archives: list[Archive], root: Path) -> Iterator[Path]:
    """A torchvision root with verified files: `root`, or a temporary directory if `root` is read-only."""
    _verify_extracted_files(archives, root)
    if all(archive.is_extracted(root) for archive in archives):
        yield root
        return
    try:
        _install_missing_archives(archives, root)
    except OSError as error:
        if not all(archive.find_local_file(root) for archive in archives):
            raise AuditError(f"Cannot write to {root} ({error}). {_format_download_help(archives, root)}") from error
    else:
        yield root
        return
    with TemporaryDirectory() as temporary_directory:
        for archive in archives:
            _install_archive(archive, archives, root, Path(temporary_directory))
        yield Path(temporary_directory)


def _verify_extracted_files(archives: list[Archive], root: Path) -> None:
    for archive in archives:
        for member, md5 in archive.md5_by_member.items():
            if (root / member).is_file() and not check_md5(root / member, md5):
                raise AuditError(
                    f"{root / member} is truncated or corrupt: its checksum does not match. "
                    f"Replace it, or remove it to restore it from {archive.url}."
                )


def _install_missing_archives(archives: list[Archive], root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".download.lock"):
        for archive in archives:
            if not archive.is_extracted(root):  # Another job may have extracted it before the lock was acquired.
                _install_archive(archive, archives, root, root)


def _install_archive(archive: Archive, archives: list[Archive], root: Path, output_directory: Path) -> None:
    with TemporaryDirectory(prefix=".partial-", dir=output_directory) as temporary_directory:
        staging_directory = Path(temporary_directory)
        if local_file := archive.find_local_file(root):
            try:
                _extract_archive(archive, local_file, staging_directory)
            except _CorruptArchiveError as error:
                raise AuditError(
                    f"{local_file} is truncated or corrupt ({error}). "
                    f"Replace it with {archive.url}, or remove it to download it again."
                ) from error
        else:
            try:
                _download_file(archive.url, staging_directory / "download")
                _extract_archive(archive, staging_directory / "download", staging_directory)
            except (OSError, HTTPException, _CorruptArchiveError) as error:
                if isinstance(error, HTTPError):
                    error.close()  # It holds the connection open.
                raise AuditError(
                    f"Could not download {archive.url} ({error}). {_format_download_help(archives, root)}"
                ) from error
        for member in archive.md5_by_member:
            (output_directory / member).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / member).replace(output_directory / member)


def _download_file(url: str, path: Path) -> None:
    with (
        urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        tqdm.wrapattr(response, "read", total=response.length, desc=Path(url).name, disable=None) as progress_reader,
    ):
        shutil.copyfileobj(progress_reader, file)


def _extract_archive(archive: Archive, archive_file: Path, output_directory: Path) -> None:
    try:
        if archive.path.endswith(".tar.gz"):
            with tarfile.open(archive_file, "r:gz") as tar:
                for entry in tar:
                    if entry.name in archive.md5_by_member and (content := tar.extractfile(entry)):
                        _write_file(output_directory / entry.name, content.read())
        else:
            (member,) = archive.md5_by_member
            _write_file(output_directory / member, gzip.decompress(archive_file.read_bytes()))
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise _CorruptArchiveError(error) from error
    for member, md5 in archive.md5_by_member.items():
        if not ((output_directory / member).is_file() and check_md5(output_directory / member, md5)):
            raise _CorruptArchiveError(f"{Path(member).name} is missing or fails its checksum")


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _format_download_help(archives: list[Archive], root: Path) -> str:
    urls = "".join(f"\n  {archive.url}" for archive in archives if not archive.is_extracted(root))
    archive_directory = (root / archives[0].path).parent.absolute()
    return f"Set dataset.root to a directory that has the dataset, or put these files in {archive_directory}:{urls}"
