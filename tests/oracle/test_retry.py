import io
import json
import socket
import ssl
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import httpx
import numpy as np
import pandas as pd
import pytest
import requests
import torch

from blackbox_audit import AuditError
from blackbox_audit.defenses.base import ArgmaxDefense
from blackbox_audit.oracle.retry import call_with_retries, is_transient_error
from blackbox_audit.oracle.session import Oracle
from tests.smoke_audit import QueryRecorder, predict_nearest_mean, run_smoke_audit


def build_urllib_error(status_code, headers):
    return HTTPError("http://127.0.0.1", status_code, "", headers, None)


def build_requests_error(status_code, headers):
    response = requests.Response()
    response.status_code = status_code
    response.headers.update(headers)
    return requests.HTTPError(response=response)


def build_httpx_error(status_code, headers):
    request = httpx.Request("POST", "http://127.0.0.1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status_code, headers=headers))


def wrap_error(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


HTTP_ERROR_BUILDERS = [build_urllib_error, build_requests_error, build_httpx_error]


@pytest.fixture
def retry_delays(monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


@pytest.mark.parametrize("build_error", HTTP_ERROR_BUILDERS)
def test_only_transient_status_codes_are_retried(build_error):
    status_codes = [400, 401, 404, 408, 413, 429, 500, 501, 502, 503, 504]
    retried_codes = [code for code in status_codes if is_transient_error(build_error(code, {}))]
    assert retried_codes == [408, 429, 500, 502, 503, 504]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), True),
        (TimeoutError(), True),
        (URLError(ConnectionRefusedError()), True),
        (URLError(socket.gaierror(socket.EAI_AGAIN, "")), True),
        (requests.ConnectionError(), True),
        (requests.ReadTimeout(), True),
        (httpx.ConnectError(""), True),
        (httpx.ReadTimeout(""), True),
        (httpx.RemoteProtocolError(""), True),
        (wrap_error(TimeoutError()), True),
        (URLError(socket.gaierror(socket.EAI_NONAME, "")), False),
        (URLError(ssl.SSLCertVerificationError()), False),
        (URLError("unknown url type"), False),
        (requests.exceptions.MissingSchema(), False),
        (httpx.LocalProtocolError(""), False),
        (FileNotFoundError(), False),
        (KeyError("weights"), False),
    ],
    ids=repr,
)
def test_error_classification(error, expected):
    assert is_transient_error(error) == expected


def test_backoff_is_exponential_and_bounded_by_max_retries(retry_delays):
    function = Mock(side_effect=ConnectionError("refused"))
    with pytest.raises(AuditError, match=r"refused\n.*max_retries=9"):
        call_with_retries(function, 9, Mock())
    assert function.call_count == 10
    assert retry_delays == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize("build_error", HTTP_ERROR_BUILDERS)
def test_retry_after_header_sets_the_delay(retry_delays, build_error):
    header_values = ["7", formatdate(time.time() + 100, usegmt=True), "invalid"]
    errors = [wrap_error(build_error(429, {"Retry-After": value})) for value in header_values]
    assert call_with_retries(Mock(side_effect=[*errors, "labels"]), 3, Mock()) == "labels"
    assert retry_delays == [7, pytest.approx(100, abs=10), 2]


def test_deterministic_error_is_not_retried(retry_delays):
    with pytest.raises(AuditError, match="KeyError"):
        run_smoke_audit(QueryRecorder(max_call_count=0, error=KeyError))
    assert retry_delays == []


def test_failing_reset_before_a_batch_is_retried_max_retries_times(retry_delays):
    reset_defense = Mock(side_effect=ConnectionError("refused"))
    oracle = Oracle(ArgmaxDefense(torch.nn.Flatten()), 4, max_retries=3, reset_defense=reset_defense)
    oracle.enable_resets()
    with pytest.raises(AuditError, match="max_retries=3"):
        oracle.open_session(0)(torch.zeros(1, 1, 2, 2))
    assert reset_defense.call_count == 4


class FaultyServiceHandler(BaseHTTPRequestHandler):
    """Limits batches to 16 images, and fails every 20th request with 429, 503 or a timeout in rotation."""

    def do_POST(self):
        images = torch.from_numpy(np.load(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"])))))
        self.server.batch_sizes.append(len(images))
        fault_index, remainder = divmod(len(self.server.batch_sizes), 20)
        if len(images) > 16:
            self.send_error(413)
        elif remainder:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(predict_nearest_mean(images).tolist()).encode())
        elif fault_index % 3:
            self.send_error((429, 503)[fault_index % 3 - 1])
        else:
            self.rfile.read()  # Blocks until the client times out and disconnects.

    def log_message(self, *args):
        pass


def test_faulty_http_service_gives_the_fault_free_result(retry_delays):
    def query_service(images):
        body = io.BytesIO()
        np.save(body, images.numpy())
        request = Request(f"http://127.0.0.1:{server.server_port}", body.getvalue())
        with opener.open(request, timeout=1) as response:
            return json.load(response)

    opener, options = build_opener(ProxyHandler({})), {"attacks": ["fgsm", "rays"]}
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyServiceHandler) as server:
        server.batch_sizes = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            result = run_smoke_audit(query_service, batch_size=16, **options)
        finally:
            server.shutdown()
    expected = run_smoke_audit(predict_nearest_mean, **options)
    pd.testing.assert_frame_equal(result.table, expected.table)
    np.testing.assert_equal(result.examples, expected.examples)
    assert len(retry_delays) >= len(server.batch_sizes) // 20 >= 3
    assert max(server.batch_sizes) == 16
