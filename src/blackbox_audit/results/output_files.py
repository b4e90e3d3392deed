"""Ownership of the files in an output directory, so that only files written by this package are ever replaced."""

import fnmatch
import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from blackbox_audit.errors import AuditError

# Each line is a generated file's name, a tab and its SHA-256. Format 1 recorded the name alone.
MANIFEST_NAME = ".written"
# Format 1 listed report.html in no manifest.
_FORMAT_1_HTML_SIGNATURE = b'<link rel="icon" href="data:,">\n<title>Blackbox Audit: '


def iterate_candidate_names(file_name: str) -> Iterator[str]:
    """Yield `report.html`, `report.2.html`, `report.3.html` and so on."""
    yield file_name
    stem, _, extension = file_name.rpartition(".")
    yield from (f"{stem}.{suffix_number}.{extension}" for suffix_number in count(2))


@contextmanager
def create_staging_directory(output_directory: Path, description: str) -> Iterator[Path]:
    """Yield a temporary subdirectory. An OSError in the block becomes an AuditError that names `description`."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=output_directory) as staging_directory:
            yield Path(staging_directory)
    except OSError as error:
        cause = f"{error.strerror} ({error.filename})" if error.filename else error.strerror or error
        raise AuditError(
            f"Cannot write {description} to {output_directory}: {cause}. The existing files are unchanged."
        ) from error


def move_files(path_pairs: list[tuple[Path, Path]]) -> None:
    """Apply every (source, destination) move in order, or roll all back. No destination may exist before its move."""
    completed_moves = []
    try:
        for source, destination in path_pairs:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)
            completed_moves.append((source, destination))
    except BaseException:
        for source, destination in reversed(completed_moves):
            destination.replace(source)
        raise


def find_generated_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in `directory` that a report generated and that is unmodified."""
    manifest_path = directory / MANIFEST_NAME
    lines = manifest_path.read_text(encoding="utf-8", errors="replace").splitlines() if manifest_path.is_file() else []
    recorded_digests = dict(line.partition("\t")[::2] for line in lines)
    digests = {}
    for path in directory.iterdir() if directory.is_dir() else ():
        if path.name in recorded_digests and path.is_file():
            digest = _compute_digest(path.read_bytes())
            if recorded_digests[path.name] in ("", digest):
                digests[path.name] = digest
        elif path.name == "report.html" and path.is_file() and _FORMAT_1_HTML_SIGNATURE in path.read_bytes():
            digests[path.name] = _compute_digest(path.read_bytes())
    return digests


def write_generated_files(
    contents: Mapping[Path, bytes], output_directory: Path, pruned_patterns: Mapping[str, str]
) -> list[Path]:
    """Write `contents`, keyed by relative path, as one transaction, and return the written paths in the same order.

    A name that collides with a user's file is replaced by the next unused candidate. `pruned_patterns` maps a
    relative directory to a glob. Its previously generated files that match and are not written again are deleted.
    """
    directories = {output_directory / path.parent for path in contents}
    patterns = {output_directory / name: pattern for name, pattern in pruned_patterns.items()}
    with create_staging_directory(output_directory, "the report") as staging_directory:
        generated_files = {directory: find_generated_files(directory) for directory in directories | patterns.keys()}
        new_files: dict[Path, bytes] = {}
        for relative_path, content in contents.items():
            directory = output_directory / relative_path.parent
            for name in iterate_candidate_names(relative_path.name):
                path = directory / name
                is_available = not path.exists(follow_symlinks=False) or name in generated_files[directory]
                if path not in new_files and (is_available or (path.is_file() and path.read_bytes() == content)):
                    new_files[path] = content
                    break
        written_paths = list(new_files)

        obsolete_paths = set()
        for directory, digests in generated_files.items():
            if directory in patterns:
                obsolete_paths.add(directory / MANIFEST_NAME)
                for name in fnmatch.filter(digests, patterns[directory]):
                    obsolete_paths.add(directory / name)
                    del digests[name]
            digests |= {
                path.name: _compute_digest(new_files[path]) for path in written_paths if path.parent == directory
            }
            if digests:
                lines = (f"{name}\t{digest}\n" for name, digest in sorted(digests.items()))
                new_files[directory / MANIFEST_NAME] = "".join(lines).encode()

        old_paths = [path for path in obsolete_paths | new_files.keys() if path.is_file()]
        path_pairs = [(path, staging_directory / f"old-{index}") for index, path in enumerate(old_paths)]
        for index, (path, content) in enumerate(new_files.items()):
            (staged_path := staging_directory / f"new-{index}").write_bytes(content)
            path_pairs.append((staged_path, path))
        move_files(path_pairs)
    return written_paths


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
