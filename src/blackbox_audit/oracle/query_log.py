"""An append-only log of a defense's predicted labels, from which an interrupted session is replayed.

Each session writes its own files, so parallel jobs need no lock, on a network file system either. `*.labels` contains
fixed-size records, and `*.probes` contains a few recent images with their labels, for change detection.
"""

import hashlib
import struct
import uuid
from collections import deque
from pathlib import Path

import torch
from torch import Tensor

from blackbox_audit.cache import storage

PROBE_COUNT = 16

_KEY_SIZE = 12
_RECORD = struct.Struct(f"<{_KEY_SIZE}si")


class SessionLog:
    """The logged labels of the sessions with one `seed`.

    A record's key covers the image and its index in the session, so a randomized defense that is queried twice with
    one image has two records.
    """

    def __init__(self, directory: Path, seed: int) -> None:
        self._path = directory / f"{seed}-{uuid.uuid4().hex}.labels"
        self._next_probe_offset = 0
        self._recent_queries: deque[tuple[Tensor, Tensor]] = deque(maxlen=PROBE_COUNT)
        self._labels_by_key: dict[bytes, int] = {}
        for path in sorted(directory.glob(f"{seed}-*.labels")):
            content = path.read_bytes()
            complete_size = len(content) - len(content) % _RECORD.size  # A crash may truncate the last record.
            self._labels_by_key.update(_RECORD.iter_unpack(content[:complete_size]))

    def find_labels(self, keys: list[bytes]) -> list[int | None]:
        return [self._labels_by_key.get(key) for key in keys]

    def append_labels(self, keys: list[bytes], images: Tensor, labels: Tensor, query_offset: int) -> None:
        self._recent_queries.extend(zip(images[-PROBE_COUNT:].detach(), labels[-PROBE_COUNT:], strict=True))
        # Probes are written first, so that no label is logged without them, and again whenever `query_offset` doubles.
        if query_offset >= self._next_probe_offset:
            probe_images, probe_labels = map(torch.stack, zip(*reversed(self._recent_queries), strict=True))
            save_probes(probe_images, probe_labels, self._path.with_suffix(".probes"))
            self._next_probe_offset = 2 * query_offset + 1
        with storage.translate_write_errors(self._path), self._path.open("ab") as file:
            file.write(b"".join(map(_RECORD.pack, keys, labels.tolist())))


def compute_query_keys(images: Tensor, first_query_offset: int) -> list[bytes]:
    return [
        hashlib.sha256(query_offset.to_bytes(8) + image.tobytes()).digest()[:_KEY_SIZE]
        for query_offset, image in enumerate(images.detach().float().cpu().numpy(), first_query_offset)
    ]


def save_probes(images: Tensor, labels: Tensor, path: Path) -> None:
    storage.save_tensors({"images": images, "labels": labels}, path)


def load_probes(path: Path) -> list[tuple[Tensor, int]]:
    """Return the (image, label) pairs in `path`, on the CPU, or none if it is missing or corrupt."""
    probes = storage.load_tensors(path, torch.device("cpu"))
    return [] if probes is None else list(zip(probes["images"], probes["labels"].tolist(), strict=True))
