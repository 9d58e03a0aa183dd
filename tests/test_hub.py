"""Checkpoint downloads, against a mock hub and license server on loopback."""

import hashlib
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from tabpfn import browser_auth
from tabpfn.settings import settings

from probekit import ProbekitError, load_encoder
from probekit.models.tabpfn.hub import RELEASES, fetch_checkpoint

CHECKPOINT_URL_PATH = "/Prior-Labs/TabPFN-v2-clf/resolve/main/tabpfn-v2-classifier.ckpt"
RESET_CONNECTION = 0


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests.append((self.command, self.path))
        status, body = 200, b"{}"
        if path.endswith((".ckpt", ".safetensors")):
            failures = server.failures[self.command]
            status, body = failures.pop(0) if failures else server.status, server.checkpoint
        elif path.startswith("/api/models/"):
            body = b'{"cardData": {"license_name": "test-license"}}'
        elif path == "/account/license/":
            body = json.dumps({"accepted": server.license_accepted}).encode()
        if status == RESET_CONNECTION:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
            return
        self.send_response(status)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def set_hub_endpoint(monkeypatch, url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tiny_path, tmp_path, monkeypatch):
    """Route all requests of this process and its children to a mock server, with empty caches."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.checkpoint = tiny_path.read_bytes()
        server.status, server.license_accepted = 200, True
        server.requests, server.failures = [], {"HEAD": [], "GET": []}
        url = f"http://127.0.0.1:{server.server_port}"

        for name in list(os.environ):
            if any(part in name.upper() for part in ("HF_", "PROXY", "TABPFN_")):
                monkeypatch.delenv(name)
        # tabpfn hard-codes some HTTPS hosts. A child process reaches the mock as their proxy.
        monkeypatch.setenv("https_proxy", url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("TABPFN_MODEL_CACHE_DIR", str(tmp_path / "tabpfn"))
        monkeypatch.setenv("TABPFN_NO_BROWSER", "1")

        def open_mock_url(request, timeout):
            parts = urlsplit(getattr(request, "full_url", request))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"{url}{parts.path}?{parts.query}", timeout=timeout)

        monkeypatch.setattr(urllib.request, "urlopen", open_mock_url)
        set_hub_endpoint(monkeypatch, url)
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "hub" / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "hub" / "token"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(settings.tabpfn, "model_cache_dir", tmp_path / "tabpfn")
        monkeypatch.setattr(browser_auth, "_accepted_repos", set())
        monkeypatch.setattr(browser_auth, "_CACHE_DIR", tmp_path)
        for name in ("_TOKEN_FILE", "_CLIENT_TOKEN_FILE"):
            monkeypatch.setattr(browser_auth, name, tmp_path / "token")

        huggingface_hub.close_session()  # the shared client reads proxy settings once
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        huggingface_hub.close_session()
        server.shutdown()


def count_downloads(hub):
    return sum(method == "GET" and ".ckpt" in path for method, path in hub.requests)


def run_cache_command():
    line = "-m probekit cache --layers 1 --train 1 --val 0 --test 0 --precision float32 --json"
    return subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)


def test_default_encoder_downloads_once(hub, tiny):
    first = run_cache_command()
    assert first.returncode == 0, first.stderr
    encoder = json.loads(first.stdout)["provenance"]["encoder"]
    assert (encoder["name"], encoder["weights"]) == ("tabpfn-v2", tiny.info.weights)
    assert ("GET", CHECKPOINT_URL_PATH) in hub.requests
    hub.requests.clear()
    assert run_cache_command().returncode == 0
    assert hub.requests == []


def test_http_403_prints_one_line_with_alternatives(hub, tmp_path):
    hub.status = 403
    result = run_cache_command()
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert all(part in message for part in ("HTTP 403", "--encoder small", "--encoder PATH"))
    assert not (tmp_path / "activations").exists()
    assert hub.requests == [("HEAD", CHECKPOINT_URL_PATH)]


def test_tabpfn_cache_directory_has_priority(hub, tiny, tiny_path, tmp_path):
    (tmp_path / "tabpfn").mkdir()
    tiny_path.copy(tmp_path / "tabpfn" / "tabpfn-v2-classifier.ckpt")
    assert load_encoder(precision="float32").info.weights == tiny.info.weights
    assert hub.requests == []


def test_download_of_version_0_1_is_reused(hub):
    release = RELEASES["tabpfn-v2.5"]
    expected = huggingface_hub.hf_hub_download(release.repository, release.file)
    hub.requests.clear()
    assert str(fetch_checkpoint("tabpfn-v2.5")) == expected
    assert hub.requests == []


@pytest.mark.parametrize("name", RELEASES)
def test_license_is_checked_from_version_2_5(hub, monkeypatch, name):
    monkeypatch.setenv("TABPFN_TOKEN", "test-token")
    assert fetch_checkpoint(name).read_bytes() == hub.checkpoint
    release = RELEASES[name]
    assert ("GET", f"/{release.repository}/resolve/main/{release.file}") in hub.requests
    license_checked = ("GET", "/account/license/?version=test-license") in hub.requests
    assert license_checked == (name in ("tabpfn-v2.5", "tabpfn-v2.6", "tabpfn-v3", "tabpfn-v3.5"))


@pytest.mark.parametrize(("token", "hint"), [("", "TABPFN_TOKEN"), ("test-token", "Accept it")])
def test_unaccepted_license_blocks_download(hub, monkeypatch, token, hint):
    monkeypatch.setenv("TABPFN_TOKEN", token)
    hub.license_accepted = False
    with pytest.raises(ProbekitError, match=f"non-commercial.*{hint}.*`encoder=small`"):
        fetch_checkpoint("tabpfn-v2.6")
    assert count_downloads(hub) == 0


@pytest.mark.parametrize(
    ("method", "status"), [("HEAD", 503), ("GET", 503), ("HEAD", RESET_CONNECTION)]
)
def test_transient_error_is_retried(hub, monkeypatch, method, status):
    monkeypatch.setenv("TABPFN_TOKEN", "test-token")
    hub.failures[method] = [status]
    assert fetch_checkpoint("tabpfn-v2.5").read_bytes() == hub.checkpoint  # v2.5 has no fallback
    assert hub.failures[method] == []


def test_persistent_error_stops_after_four_attempts(hub, tmp_path, caplog):
    hub.failures["GET"] = [503] * 100
    with pytest.raises(ProbekitError, match="HTTP 503"):
        fetch_checkpoint("tabpfn-v2")
    assert count_downloads(hub) == 4 * 3  # the hub, then tabpfn's two fallback URLs
    assert not [record for record in caplog.records if record.name.startswith("tabpfn")]
    assert list((tmp_path / "tabpfn").rglob("*.ckpt")) == []


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "unresponsive"])
def test_unreachable_hub_fails_within_seconds(hub, monkeypatch, is_listening):
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        if is_listening:
            endpoint.listen()
        set_hub_endpoint(monkeypatch, f"http://127.0.0.1:{endpoint.getsockname()[1]}")
        start = time.monotonic()
        with pytest.raises(ProbekitError, match="Timeout" if is_listening else "ConnectError"):
            fetch_checkpoint("tabpfn-v2")
    assert time.monotonic() - start < 20
    assert hub.requests == []


def test_concurrent_callers_share_one_download(hub):
    with ThreadPoolExecutor(3) as executor:
        (path,) = set(executor.map(fetch_checkpoint, ["tabpfn-v2"] * 3))
    assert path.read_bytes() == hub.checkpoint
    assert count_downloads(hub) == 1
