import gzip
import hashlib
import http.server
import threading
from functools import partial
from pathlib import Path

import pytest

from fedpareto.core.errors import UserError
from fedpareto.data.downloads import fetch
from tests.processes import free_port

MD5 = hashlib.md5(b"content").hexdigest()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("FEDPARETO_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def url(tmp_path):
    (tmp_path / "file.gz").write_bytes(gzip.compress(b"content"))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/file.gz"
        server.shutdown()


def test_a_file_is_downloaded_once_and_checked_decompressed(url):
    assert fetch("set", url, MD5) == b"content"
    Path("file.gz").unlink()
    assert fetch("set", url, MD5) == b"content"
    Path("data/set/file.gz").write_bytes(gzip.compress(b"content")[:-5])
    with pytest.raises(UserError, match="damaged"):
        fetch("set", url, MD5)


def test_a_download_with_the_wrong_checksum_is_not_kept(url):
    with pytest.raises(UserError, match="wrong checksum"):
        fetch("set", url, "0" * 32)
    assert not list(Path("data/set").iterdir())


def test_without_a_network_the_error_says_which_file_to_put_where(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/file.gz"
    with pytest.raises(UserError) as caught:
        fetch("set", url, MD5)
    assert f"Get it from {url} and save it as {tmp_path}/data/set/file.gz" in str(caught.value)
