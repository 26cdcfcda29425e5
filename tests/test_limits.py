"""Work that cannot fit in memory is refused before it starts; many tensors cost linear work."""

import fnmatch
import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from support import RG, gaussian, refusal, rg, sets
from torch import nn

import rgcore
from rg_inspect.layouts import Layouts
from rgcore import Checkpoint, StoredTensor
from rgcore.base import memory
from rgcore.base.errors import explain
from rgcore.plugin.registry import Registry
from rgcore.training import sizing

GIB = 2**30
HUGE_GPT = """
data = { use = "python-stdlib", tokenizer = "bytes", train_tokens = 10000 }
model = { use = "gpt", blocks = 1024, width = 16384 }
optimizer = "adamw"
"""


@pytest.fixture
def cgroup(monkeypatch):
    """Puts this process in a control group whose parent has that limit."""

    def limit(size, line="0::/job/step", file="job/memory.max"):
        Path("own").write_text(f"3:cpu:/elsewhere\n{line}\n")
        Path("groups", file).with_name("step").mkdir(parents=True, exist_ok=True)
        Path("groups", file).write_text(f"{size}\n")
        Path("groups", file).with_name("step").joinpath(Path(file).name).write_text("max\n")
        monkeypatch.setattr(memory, "CGROUPS", Path("groups"))
        monkeypatch.setattr(memory, "OWN_CGROUPS", Path("own"))

    return limit


@pytest.fixture
def nothing_large_is_filled(monkeypatch):
    fill = nn.Linear.reset_parameters

    def watched(layer):
        assert layer.weight.is_meta or layer.weight.nbytes <= sizing.SMALL_MODEL
        fill(layer)

    monkeypatch.setattr(nn.Linear, "reset_parameters", watched)


def test_the_limit_of_either_kind_of_control_group_is_found(cgroup):
    cgroup(1000)
    assert memory.memory_limit()[0] == 1000
    cgroup(2000, "4:memory:/job/step", "memory/job/memory.limit_in_bytes")
    assert memory.memory_limit()[0] == 2000


@pytest.mark.usefixtures("nothing_large_is_filled")
@pytest.mark.parametrize("command", ["check", "run", "sweep"])
def test_a_huge_model_is_refused_before_it_is_built(command):
    Path("huge.toml").write_text(HUGE_GPT + "[sweep]\nseeds = [1]")
    assert "weights of gpt do not fit in memory" in refusal(command, "huge.toml")
    assert not Path("runs").exists()


@pytest.mark.usefixtures("nothing_large_is_filled")
def test_weights_that_fit_but_cannot_be_trained_or_analysed_are_refused(spec, cgroup):
    cgroup(GIB)
    wide = sets("model.hidden=[10000,10000]", "train.device=cpu")
    assert "Analysing fc2.weight (10000x10000) needs at least" in refusal("run", spec, *wide)
    said = refusal("run", spec, *wide, "--set", "analysis.matrices=[fc1.weight]")
    assert "Training 100,480,010 parameters on the CPU needs at least 1.12 GiB" in said


def test_sizing_a_model_first_leaves_its_weights_the_same(spec, monkeypatch):
    changes = {"train.steps": 4, "interventions": [{"use": "sct", "rank": 4}]}
    for name, table in (("plain", {"train.steps": 4}), ("factored", changes)):
        expected = rgcore.run(spec, name, table).weights()
        with monkeypatch.context() as patch:
            patch.setattr(sizing, "SMALL_MODEL", 4000)
            found = rgcore.run(spec, f"{name}-sized", table).weights()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_large_matrix_is_refused_under_ulimit():
    side = 32_768
    entry = {"dtype": "F16", "shape": [side, side], "data_offsets": [0, 2 * side**2]}
    header = json.dumps({"w": entry}).encode()
    with open("big.safetensors", "wb") as file:  # sparse, so it takes no space
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 2 * side**2)
    command = ["sh", "-c", 'ulimit -v 5000000 && exec "$@"', "-", *RG, "inspect", "big.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "ulimit -v leaves" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_selection_avoids_a_matrix_that_does_not_fit(cgroup):
    cgroup(GIB // 8)
    tensors = {"big": torch.zeros(4000, 4000, dtype=torch.bfloat16), "small": gaussian(20, 30)}
    safetensors.torch.save_file(tensors, "w.safetensors")
    assert "Analysing big (4000x4000) needs" in refusal("inspect", "w.safetensors")
    rg("inspect", "w.safetensors", "--matrices", "small")


@pytest.mark.parametrize("allocate", [bytearray, np.empty, torch.empty])
def test_a_failed_allocation_is_explained(allocate):
    with pytest.raises((MemoryError, RuntimeError)) as caught:
        allocate(2**58)
    assert str(explain(caught.value)).startswith("Stopped, since memory ran out.")


def test_a_full_gpu_is_explained():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert "the GPU ran out of memory" in str(explain(error))


def test_ties_among_many_embeddings_take_one_read_each():
    state = {f"emb_{index}": gaussian(4, 6, seed=index % 999) for index in range(1000)}
    state |= {"head": state["emb_7"].clone(), "other": state["emb_7"].clone()}
    reads = Counter()

    def counted(name):
        def read(index):
            part = state[name][index]
            if len(part) > 2:  # the check for fixed tables looks at two rows of each tensor
                reads[name] += 1
            return part

        return StoredTensor((4, 6), "float32", read)

    checkpoint = Checkpoint("many", {name: counted(name) for name in state})
    (found,) = Layouts(Registry.discover()).find([checkpoint])
    found.keep(list(state))
    assert found.skipped == {"emb_999": "it is tied to emb_0", "head": "it is tied to emb_7"}
    assert len(reads) == 1001 and set(reads.values()) == {1}


def test_plain_names_are_selected_without_a_search(monkeypatch):
    assert rgcore.select(["a[0]", "a0", "b"], ["a[0]"], "matrices") == ["a[0]", "a0"]
    monkeypatch.setattr(fnmatch, "fnmatchcase", None)
    assert rgcore.select(["a", "b", "c"], ["c", "a"], "matrices") == ["a", "c"]
