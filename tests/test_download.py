import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import write_clip

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvConfig, make_env
from lit_wm.envs.distractors import benchmark_clips


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback HTTP server with two clips, which replace the benchmark's 100."""
    (tmp_path / "served").mkdir()
    checksum_lines, requests = [], []
    for name in ("video0.mp4", "video1.mp4"):
        write_clip(tmp_path / "served" / name, [200, 200])
        checksum_lines.append(f"{hashlib.sha256((tmp_path / 'served' / name).read_bytes()).hexdigest()}  {name}")
    (tmp_path / "checksums").write_text("\n".join(checksum_lines))

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served"))
    server.requests = requests
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(benchmark_clips, "SOURCE", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(benchmark_clips, "CHECKSUMS", tmp_path / "checksums")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown(), server.server_close()


def test_fetch_downloads_only_missing_or_corrupt_clips(server):
    for _ in range(2):
        with make_env(EnvConfig("synthetic_reach", ("video_hard",))) as env:
            assert abs(int(env.reset(seed=0)[0][0, 0, 0]) - 200) < 3
    assert sorted(server.requests) == ["/video0.mp4", "/video1.mp4"]
    (benchmark_clips.fetch_video_hard() / "video1.mp4").write_bytes(b"corrupt")
    benchmark_clips.fetch_video_hard()
    assert server.requests[2:] == ["/video1.mp4"]


def test_fetch_discards_clip_with_wrong_checksum(server, tmp_path):
    (tmp_path / "served" / "video1.mp4").write_bytes(b"something else")
    with pytest.raises(LitWMError, match=r"video1\.mp4 arrived with the wrong SHA-256"):
        benchmark_clips.fetch_video_hard()
    assert not list((tmp_path / "cache").rglob("*video1*"))


def test_fetch_failure_names_url_and_cache_directory(server, tmp_path):
    server.shutdown(), server.server_close()
    with pytest.raises(LitWMError, match=f"{benchmark_clips.COMMIT}/src/env/data/video_hard into {tmp_path}/cache"):
        benchmark_clips.fetch_video_hard()
