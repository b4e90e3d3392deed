"""The cache directory of a custom defense, which contains its query log and the stages that depend on it.

With `defense.identity`, the directory persists and all runs share it. Without one, it belongs to one run, serves only
to resume that run, and is deleted when the run succeeds. In both cases it is cleared if the defense has changed.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from blackbox_audit.cache.storage import translate_write_errors
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.change_detection import has_defense_changed, record_boundary_probes
from blackbox_audit.oracle.session import Oracle


@dataclass(eq=False)
class UserDefenseCache:
    directory: Path
    oracle: Oracle | None = None

    @property
    def log_directory(self) -> Path:
        return self.directory / "queries"

    def attach_oracle(self, oracle: Oracle, log_message: Callable[[str], None]) -> None:
        """Enable the query log of `oracle`, after clearing the directory if probe queries show a changed defense."""
        if self.directory.exists():
            with self.lock_directory():
                if has_defense_changed(oracle, self.log_directory):
                    log_message("The defense's labels differ from the cached ones, so its stages are recomputed.")
                    self.delete_directory()
        oracle.log_directory, self.oracle = self.log_directory, oracle

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        with translate_write_errors(self.directory):
            acquired_lock = FileLock(self.directory.with_suffix(".probing")).acquire()
        with acquired_lock:
            yield

    def delete_directory(self) -> None:
        if self.directory.exists():
            # The rename is atomic, so an interrupted deletion leaves no stage entry without its probes.
            deleted_directory = self.directory.with_suffix(".deleted")
            with translate_write_errors(self.directory):
                shutil.rmtree(deleted_directory, ignore_errors=True)
                shutil.rmtree(self.directory.rename(deleted_directory))


@contextmanager
def open_persistent_cache(cache_directory: Path, key: str) -> Iterator[UserDefenseCache]:
    cache = UserDefenseCache(cache_directory / "defenses" / key)
    yield cache
    # These queries come last, so they affect no result of a stateful defense, and their failure discards no result.
    if cache.oracle:
        with suppress(AuditError), cache.lock_directory():
            record_boundary_probes(cache.oracle, cache.log_directory)


@contextmanager
def open_resume_cache(cache_directory: Path, key: str) -> Iterator[UserDefenseCache]:
    """Use the first directory of `key` that no running process has locked, and delete it unless the block raises."""
    for index in count():
        directory = cache_directory / "unfinished" / f"{key}-{index}"
        with translate_write_errors(directory), suppress(Timeout):
            acquired_lock = FileLock(directory.with_suffix(".lock")).acquire(blocking=False)
            break
    with acquired_lock:
        cache = UserDefenseCache(directory)
        yield cache
        cache.delete_directory()
