"""The hub's own client against a server on loopback that breaks on cue."""

import http.server
import io
import json
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import rgcore

SIZES = {"train_tokens": 500_000, "val_tokens": 5000, "test_tokens": 5000, "context": 8}
FILES = ["sample/10BT/000.parquet", "sample/10BT/001.parquet"]


def parquet(seed):
    """Ten groups of rows; with a blank text, and with repeats."""
    letters = np.random.default_rng(seed).integers(97, 123, (200, 1500), dtype=np.uint8)
    texts = [row.tobytes().decode() for row in letters]
    texts[3], texts[150:160] = "", texts[10:20]
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO(), row_group_size=20)
    return file.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, unless `server.fault(request number)` is a status or "drop"."""

    def do_GET(self):
        server, name = self.server, re.sub(r".*/resolve/\w+/", "", self.path)
        status, body = 200, json.dumps({"id": "a/b"}).encode()
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": x, "size": len(server.files[x]), "oid": "0"} for x in FILES
            ]
            body = json.dumps(listing).encode()
        elif name in server.files:
            body = server.files[name]
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        fault = server.fault(len(server.requests))
        server.requests.append((name, span and int(span[1])))
        self.send_response(fault if isinstance(fault, int) else status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("X-Repo-Commit", self.path.split("/")[-2])
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {name: parquet(seed) for seed, name in enumerate(FILES)}
    server.requests, server.fault = [], lambda _: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address, system = f"http://127.0.0.1:{server.server_port}", huggingface_hub.HfFileSystem
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(address)
    monkeypatch.setattr(
        huggingface_hub,
        "HfFileSystem",
        lambda: system(endpoint=address, block_size=1024, skip_instance_cache=True),
    )
    monkeypatch.setattr(time, "sleep", lambda _: None)
    package = type(dataset()).__module__.rpartition(".")[0]
    monkeypatch.setattr(sys.modules[f"{package}.batches"], "CHARACTERS_AT_A_TIME", 20_000)
    yield server
    server.shutdown()
    server.server_close()


def dataset(**options):
    table = {"use": "fineweb-edu", "tokenizer": "bytes", "cache": "cache", "skip_repeats": True}
    return rgcore.choose("dataset", table | SIZES | options).build()


@pytest.fixture
def unbroken(server):
    """The identity, which has each split's SHA-256, and the requests of a download that works."""
    identity, requests = dataset(cache="unbroken").load(), server.requests.copy()
    server.requests.clear()
    return identity, requests


@pytest.mark.parametrize("fault", [503, "drop"])
@pytest.mark.parametrize("first", [8, 17])
def test_a_download_outlasts_six_failures(server, unbroken, fault, first):
    identity, requests = unbroken
    server.fault = lambda number: fault if first <= number < first + 6 else None
    assert dataset().load() == identity
    assert server.requests.count(requests[first - 1]) == 1, "it started again"


def test_a_download_outlasts_a_busy_hub_at_its_start(server, unbroken):
    server.fault = lambda number: 503 if number < 6 else None
    assert dataset().load() == unbroken[0]


@pytest.mark.parametrize("killed", [False, True])
def test_the_next_command_goes_on(server, unbroken, killed):
    identity, requests = unbroken
    server.fault = lambda number: 503 if number >= len(requests) - 2 else None
    with pytest.raises(rgcore.RgError, match=r"(?s)503.*goes on where") as caught:
        dataset().load()
    assert "Parquet" not in str(caught.value)
    (kept,) = Path("cache/corpora").glob("*.download")
    if killed:  # in the middle of a write, and with no chance to clear up
        last = max(kept.iterdir(), key=lambda file: int(file.stem))
        last.write_bytes(last.read_bytes()[:5000])
        shutil.copytree(kept, kept.with_suffix(".partial"))
    server.requests, server.fault = [], lambda _: None
    assert dataset().load() == identity
    assert len(server.requests) < len(requests) / 2
    assert [path.suffix for path in Path("cache/corpora").glob("*/")] == [""]


def test_a_refusal_is_not_tried_again(server):
    server.fault = lambda _: 403
    with pytest.raises(rgcore.RgError, match="403"):
        dataset().load()
    assert len(server.requests) == 1


def test_once_loaded_a_corpus_and_its_tokenizer_need_no_network(server, monkeypatch):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(["ab ab"], vocab_size=260, show_progress=False)
    server.files["tokenizer.json"] = bpe.to_str().encode()
    server.fault = lambda number: 503 if number < 6 else None
    options = {"tokenizer": "gpt2", "train_tokens": 5000}
    identity = dataset(**options).load()
    server.requests, server.fault = [], lambda _: 503
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)  # it may send telemetry
    job = dataset(**options)
    assert job.load() == identity
    assert job.tokenizer.decode(job.prompts()[0][0].tolist()).isalpha()
    assert server.requests == []
