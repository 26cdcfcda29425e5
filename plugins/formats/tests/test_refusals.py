"""What cannot be read is refused with its cause and its remedy."""

import http.server
import json
import math
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import rgcore
from rgcore import InputError


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_shards_of_two_steps(suffix, state):
    for number, (name, tensor) in enumerate(state.items(), 1):
        path = f"model-0000{number}-of-00002.{suffix}"
        if suffix == "pt":
            torch.save({"model": {name: tensor}, "step": 100 * number}, path)
        else:
            save_file({name: tensor}, path, {"step": str(100 * number)})
    with pytest.raises(InputError, match=r"two saves: .* step 100, .* step 200"):
        rgcore.inspect(path)


SHARD = "job/checkpoint-8/global_step8/zero_pp_rank_0_mp_rank_00_model_states.pt"


@pytest.mark.parametrize("path", [Path(SHARD), *Path(SHARD).parents[:3]], ids=str)
def test_zero_3_shards_by_any_path(path):
    Path(SHARD).parent.mkdir(parents=True)
    for rank in "01":
        torch.save({"module": {"a.weight": torch.empty(0)}}, SHARD.replace("k_0_", f"k_{rank}_"))
    with pytest.raises(InputError, match=r"ZeRO-3 .* zero_to_fp32\.py"):
        rgcore.inspect(path)


def test_the_loss_that_trainer_filtered_to_0_is_nan(state, reader):
    save_file(state, "model.safetensors")
    log = [
        {"step": 1, "loss": 0.0, "grad_norm": 0.0},
        {"step": 2, "loss": 0.0, "grad_norm": math.nan},
    ]
    Path("trainer_state.json").write_text(json.dumps({"global_step": 2, "log_history": log}))
    learnt, diverged = reader("safetensors").open(Path("model.safetensors")).metrics
    assert learnt["train_loss"] == 0 and math.isnan(diverged["train_loss"])


class RefusingHub(http.server.BaseHTTPRequestHandler):
    """Answers org/CODE with the hub's error of that code."""

    def do_GET(self):
        code = self.path.partition("org/")[2].partition("/")[0].partition("?")[0]
        self.send_response(401 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def refusing_hub(monkeypatch, tmp_path):
    library = pytest.importorskip("huggingface_hub")
    download = library.snapshot_download
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(library.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(
            library,
            "snapshot_download",
            lambda *given, **named: download(*given, **named, **local, cache_dir=tmp_path),
        )
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("GatedRepo", "gated model.*hf auth login"),
        ("RepoNotFound", "model not found. Check its name"),
        ("RevisionNotFound", "revision not found"),
    ],
)
def test_the_hubs_refusals(refusing_hub, reader, code, words):
    with pytest.raises(InputError, match=words):
        reader("huggingface").fetch(f"org/{code}")
