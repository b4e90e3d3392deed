"""Audit a classifier behind an HTTP API. The script starts the server on localhost; replace it with your own URL."""

import io
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from torch import Tensor

from blackbox_audit import audit
from blackbox_audit.data.sample import load_sample

MAX_BATCH_SIZE = 64

dataset = load_sample()
pixels = dataset.train_images.flatten(1).numpy() / 255
weights = np.linalg.solve(pixels.T @ pixels + 100 * np.eye(784), pixels.T @ np.eye(10)[dataset.train_labels])
request_counter = count(1)


class PredictionHandler(BaseHTTPRequestHandler):
    """Serves a least-squares classifier, with a batch limit and an occasional 429 response."""

    def do_POST(self) -> None:
        images = np.load(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"]))))
        if len(images) > MAX_BATCH_SIZE:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        elif next(request_counter) % 200 == 2:
            self.send_error(HTTPStatus.TOO_MANY_REQUESTS)
        else:
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(json.dumps((images.reshape(len(images), -1) @ weights).argmax(1).tolist()).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Disable the access log."""


class ServiceClient:
    """Raises HTTP errors and timeouts unhandled, so that the audit retries the transient ones."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.opener = build_opener(ProxyHandler({}))  # A proxy cannot reach this machine's localhost.

    def __call__(self, images: Tensor) -> list[int]:
        body = io.BytesIO()
        np.save(body, images.numpy())
        with self.opener.open(Request(self.url, body.getvalue()), timeout=30) as response:
            return json.load(response)


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 0), PredictionHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = audit(
            ServiceClient(f"http://127.0.0.1:{server.server_port}/predict"),
            dataset.train_images,
            dataset.test_images,
            dataset.test_labels,
            eps=0.1,
            attacks=["transfer"],
            batch_size=MAX_BATCH_SIZE,
            overrides={"cache_dir": "outputs/cache"},  # An interrupted run resumes from its query log.
        )
        server.shutdown()
    print(result)
