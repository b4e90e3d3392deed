"""Five-image versions of both datasets, served on the loopback interface."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10, FashionMNIST

from blackbox_audit.data import download, standard
from blackbox_audit.data.standard import load_standard_dataset
from blackbox_audit.errors import AuditError

RGB_IMAGES = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), dtype=np.uint8)
IMAGES = {"cifar10": RGB_IMAGES, "fmnist": RGB_IMAGES[:, :1, :28, :28]}
LABELS = np.array([9, 0, 3, 1, 2], np.uint8)
TRAIN_SLICE, TEST_SLICE = slice(0, 3), slice(3, 5)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def encode_cifar_batch(index_slice):
    return pickle.dumps({"data": RGB_IMAGES[index_slice].reshape(-1, 3072), "labels": LABELS[index_slice].tolist()})


def encode_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


FILES = {
    "fmnist": {
        "train-images-idx3-ubyte": encode_idx(IMAGES["fmnist"][TRAIN_SLICE, 0]),
        "train-labels-idx1-ubyte": encode_idx(LABELS[TRAIN_SLICE]),
        "t10k-images-idx3-ubyte": encode_idx(IMAGES["fmnist"][TEST_SLICE, 0]),
        "t10k-labels-idx1-ubyte": encode_idx(LABELS[TEST_SLICE]),
    },
    "cifar10": {
        "data_batch_1": encode_cifar_batch(TRAIN_SLICE),
        "test_batch": encode_cifar_batch(TEST_SLICE),
        "batches.meta": pickle.dumps({"label_names": list("abcdefghij")}),
    },
}
ARCHIVES = {
    "fmnist": {f"{name}.gz": gzip.compress(content) for name, content in FILES["fmnist"].items()},
    "cifar10": {"cifar-10-python.tar.gz": encode_tar(FILES["cifar10"])},
}
FILE_DIRECTORIES = {"fmnist": "FashionMNIST/raw", "cifar10": "cifar-10-batches-py"}
ARCHIVE_DIRECTORIES = {"fmnist": "FashionMNIST/raw", "cifar10": "."}

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("name", FILES)]


class ArchiveRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.fault
        self.server.requests.append(self.path[1:])
        if fault == "404":
            self.send_error(404)
            return
        content = (
            b"<html>Log in</html>"
            if fault == "html_response"
            else (ARCHIVES["fmnist"] | ARCHIVES["cifar10"])[self.path[1:]]
        )
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault in ("truncated", "timeout") else content)
        if fault == "timeout":
            self.server.finished.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def http_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveRequestHandler) as server:
        server.fault, server.requests, server.finished = None, [], threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/"
        checksums = {
            name: {file: hashlib.md5(content).hexdigest() for file, content in FILES[name].items()} for name in FILES
        }
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(FashionMNIST, "mirrors", [url])
        monkeypatch.setattr(standard, "FMNIST_MD5_BY_FILE", checksums["fmnist"])
        monkeypatch.setattr(CIFAR10, "url", url + CIFAR10.filename)
        monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", checksums["cifar10"]["data_batch_1"]]])
        monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", checksums["cifar10"]["test_batch"]]])
        monkeypatch.setitem(CIFAR10.meta, "md5", checksums["cifar10"]["batches.meta"])
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (directory / file).write_bytes(content)


def read_files(root):
    return {path.name: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.suffix != ".lock"}


def assert_dataset_loads(name, root):
    dataset = load_standard_dataset(name, root)
    assert dataset.train_images.dtype == torch.uint8
    assert dataset.train_labels.dtype == torch.int64
    assert np.array_equal(torch.cat([dataset.train_images, dataset.test_images]), IMAGES[name])
    assert (dataset.train_labels.tolist(), dataset.test_labels.tolist()) == ([9, 0, 3], [1, 2])
    assert dataset.class_names[9] == {"fmnist": "Ankle boot", "cifar10": "j"}[name]


def test_download_prints_nothing_and_is_cached(name, tmp_path, http_server, capfd):
    assert_dataset_loads(name, tmp_path / "new")
    assert_dataset_loads(name, tmp_path / "new")
    assert http_server.requests == list(ARCHIVES[name])
    assert read_files(tmp_path) == FILES[name]
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore")  # Threads share the warning filters that loading saves and restores.
def test_parallel_jobs_download_once(name, tmp_path, http_server):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_dataset_loads, [name] * 4, [tmp_path] * 4))
    assert http_server.requests == list(ARCHIVES[name])


@pytest.mark.parametrize("fault", ["404", "truncated", "html_response", "timeout"])
def test_failed_download_names_the_files_and_leaves_no_partial_file(name, tmp_path, http_server, monkeypatch, fault):
    http_server.fault = fault
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(AuditError, match="Could not download") as error_info:
        load_standard_dataset(name, tmp_path)
    assert f"put these files in {tmp_path / ARCHIVE_DIRECTORIES[name]}:" in str(error_info.value)
    assert all(file in str(error_info.value) for file in ARCHIVES[name])
    assert read_files(tmp_path) == {}


def simulate_read_only_root(monkeypatch):
    """File modes do not apply to a test that runs as root."""

    def raise_read_only_error(path):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(download, "FileLock", raise_read_only_error)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("layout", ["extracted", "archives", "archives in root"])
def test_local_files_load_without_requests(name, tmp_path, http_server, monkeypatch, layout, read_only):
    files = FILES[name] if layout == "extracted" else ARCHIVES[name]
    write_files(
        tmp_path / {"extracted": FILE_DIRECTORIES[name], "archives": ARCHIVE_DIRECTORIES[name]}.get(layout, "."), files
    )
    if read_only:
        simulate_read_only_root(monkeypatch)
    assert_dataset_loads(name, tmp_path)
    assert http_server.requests == []
    assert read_files(tmp_path) == (files if read_only else files | FILES[name])


def test_empty_read_only_root_error_names_the_config_key(name, tmp_path, monkeypatch):
    simulate_read_only_root(monkeypatch)
    with pytest.raises(AuditError, match=r"Cannot write to .*dataset\.root"):
        load_standard_dataset(name, tmp_path)


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda content: content[:-200], lambda content: content[:500] + bytes(20) + content[520:]]
)
@pytest.mark.parametrize(("files", "directories"), [(FILES, FILE_DIRECTORIES), (ARCHIVES, ARCHIVE_DIRECTORIES)])
def test_corrupt_local_file_is_reported_and_preserved(name, tmp_path, http_server, files, directories, corrupt_bytes):
    corrupt_file = next(iter(files[name]))
    local_files = files[name] | {corrupt_file: corrupt_bytes(files[name][corrupt_file])}
    write_files(tmp_path / directories[name], local_files)
    with pytest.raises(AuditError, match=f"{corrupt_file} is truncated or corrupt"):
        load_standard_dataset(name, tmp_path)
    assert read_files(tmp_path) == local_files
    assert http_server.requests == []
