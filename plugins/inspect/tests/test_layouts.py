"""The host's side of layouts: the options, live modules, the recorder and the contract suite."""

import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import plain_spectra as plain
import pytest
import torch
from safetensors.torch import save_file
from support import gaussian, plugin, refusal, rg, rg_json
from torch import nn

import rg_inspect
import rgcore
from rg_inspect.layouts import Layouts
from rg_inspect.modules import live_checkpoint
from rgcore.plugin.registry import Registry
from rgcore.testing import ContractError, check

QUICK = ("--null", "none")


@pytest.fixture
def file():
    state = {"h.0.experts.w1": gaussian(2, 12, 20), "h.0.qkv.weight": gaussian(36, 12)}
    save_file(state | {"odd": gaussian(3, 12, 14)}, "m.safetensors")
    return "m.safetensors"


def names(*arguments):
    return [row["matrix"] for row in rg_json("inspect", *arguments, *QUICK)]


def test_the_run_says_how_it_was_read(file):
    options = ("--split", "--layout", "od?=conv", "--out", "out", *QUICK)
    assert "Kept, though it stays whole" in rg("inspect", file, *options).stderr
    run = rgcore.open_run("out")
    assert run.manifest["sources"] == ["m.safetensors --split --layout 'od?=conv'"]
    assert "odd" in set(run.fits.matrix)
    assert "other files or settings" in refusal("inspect", file, *options[1:], "--resume")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("od=conv", 'nothing that could be "conv" matches "od"'),
        ("odd=fp8:2:2", "nothing that could be"),
        ("odd=covn", 'no layout "covn"'),
        ("odd", "GLOB=KIND"),
        ("odd=conv,kernel", "conv and kernel"),
    ],
)
def test_a_bad_statement_is_refused(file, layout, message):
    assert message in refusal("inspect", file, "--layout", layout)


def test_matrices_chooses_by_a_rows_name_or_its_tensors(file):
    experts = ["h.0.experts.w1.0", "h.0.experts.w1.1"]
    assert names(file, "--matrices", "*.w1", "--out", "out") == experts
    rg("analyze", "out", "--set", "analysis.null_draws=2")
    assert list(rgcore.open_run("out").fits.matrix) == experts
    stated = ("--layout", "*.qkv.weight=qkv")
    assert names(file, *stated, "--matrices", "*.k.weight") == ["h.0.qkv.k.weight"]
    assert "more than two axes" in refusal("inspect", file, "--matrices", "odd")


def test_drop_largest_is_a_whole_number_or_auto(file):
    for text, value in (("2", 2), ("auto", "auto")):
        rg("inspect", file, "--drop-largest", text, "--out", text, *QUICK)
        assert rgcore.open_run(text).manifest["spec"]["analysis"]["drop_largest"] == value
    assert "drop_largest" in refusal("inspect", file, "--drop-largest", "1.5")


def layout(apply, order=0):
    return type("Mine", (rgcore.Layout,), {"apply": lambda _, x: apply(x), "order": order})()


def test_layouts_take_turns_by_order_then_name_however_they_were_installed():
    for step in (1, -1):
        registry, turns = Registry(), []
        registry.add("inspect", lambda: rg_inspect)
        for name, order in [("a", 5), ("c", 1), ("b", 1)][::step]:
            mine = layout(lambda _, name=name, turns=turns: turns.append(name), order)
            registry.add(name, lambda name=name, mine=mine: plugin(layout={name: mine}))
        Layouts(registry).find([rgcore.Checkpoint("empty", {})])
        assert turns == ["b", "c", "a"]


def test_without_layouts_nothing_is_fitted(file, monkeypatch):
    monkeypatch.setenv("RG_DISABLE_PLUGINS", "layouts")
    assert '"layouts" is disabled' in refusal("inspect", file)


class Unstable(rgcore.View):
    def read(self, tensors):
        return tensors["x"].read(())


@attrs.frozen
class Doubling(rgcore.View):
    def read(self, tensors):
        return tensors["x"].read(()).mul_(2)


def changing(**changes):
    def apply(inventory):
        if "x" in inventory:
            inventory.replace(["x"], attrs.evolve(inventory["x"], **changes))

    return apply


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda x: [x.skip(name, "no") for name in x], "plain linear layers"),
        (lambda x: [x[name].shape[0] for name in x], "It raised"),
        (lambda x: [t.read(()) for t in x.checkpoint.tensors.values()], "read weights"),
        (lambda x: "x" in x and x.replace(["x"]), "nothing replaces"),
        (changing(shape=(7, 7)), "said to be"),
        (changing(dtype="float16"), "said to be"),
        (changing(view=Unstable()), "same in every process"),
        (changing(view=Doubling()), "changed the tensors"),
        (changing(name="y"), "gave no x"),
        (changing(), "not the matrix expected"),
    ],
)
def test_the_suite_can_fail(apply, message):
    config = attrs.make_class("Config", [], class_body={"build": lambda _: layout(apply)})()
    with pytest.raises(ContractError, match=message):
        check("layout", config, tensors={"x": gaussian(4, 4)}, matrices={"x": gaussian(4, 4).T})


def test_a_live_module_is_seen_through_its_wrappers_and_as_it_is_now():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inner = nn.Sequential(nn.Linear(4, 6, bias=False), checkpoint_wrapper(nn.Linear(6, 4, False)))
    tensors = live_checkpoint(nn.DataParallel(nn.ModuleDict({"_orig_mod": inner}))).tensors
    assert list(tensors) == ["0.weight", "1.weight"]
    inner[0].weight = nn.Parameter(gaussian(6, 4))
    assert torch.equal(tensors["0.weight"].read((2,)), gaussian(6, 4)[2])
    nn.utils.parametrizations.spectral_norm(inner[0])
    with pytest.raises(rgcore.InputError, match="no longer stored"):
        tensors["0.weight"].read(())


def test_a_tensor_subclass_is_skipped_by_name():
    class Codes(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            return super().__torch_function__(*arguments, **keywords)

    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=False))
    model[0].weight = nn.Parameter(gaussian(6, 4).as_subclass(Codes))
    for weights in (model, model.state_dict()):
        run = rgcore.inspect(weights, nulls=[])
        assert list(run.fits.matrix) == ["1.weight"] and "a Codes" in run.skipped.reason.item()


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(gaussian(2, 12, 20))
        self.fc = nn.ModuleDict(
            {"lora_A": nn.Linear(20, 5, False), "lora_B": nn.Linear(5, 9, False)}
        )

    def change(self):
        return 1.5 * self.fc.lora_B.weight.double() @ self.fc.lora_A.weight.double()


def test_a_recorder_captures_what_views_give_and_analyze_reads_it_back():
    model, spectra = Mixture(), ["weight-esd", "update-esd", "gradient-esd"]
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), model.change().detach()
    stated = {"stack": "experts-transposed,gate-up:1:1", "fc.*": "lora:1.5"}
    options = {"every": 1, "nulls": [], "layouts": stated, "matrices": ["stack", "fc.lora"]}
    with rgcore.Recorder(model, "run", spectra=spectra, **options) as recorder:
        (model.stack.sin().sum() + model.change().square().sum()).backward()
        optimizer.step()
        recorder.step()
    for again in (False, True):
        if again:
            rg("analyze", "run")
        run, after = rgcore.open_run("run"), model.change().detach()
        for name, spectrum, matrix, rank in (
            ("stack.1.up", "weight-esd", model.stack[1, :, 1::2].detach(), 10),
            ("stack.1.up", "gradient-esd", model.stack.grad[1, :, 1::2], 10),
            ("fc.lora", "weight-esd", after, 5),
            ("fc.lora", "update-esd", after - before, 5),
        ):
            right = plain.weight_esd(matrix)[-rank:]
            np.testing.assert_allclose(run.spectrum(name, spectrum, 1), right, rtol=1e-4)
    torch.testing.assert_close(run.matrix("fc.lora", 1), after.float())
    assert "--layout" in run.manifest["sources"][0]


RANK = """
import sys, numpy as np, torch, torch.distributed as dist, rgcore
from torch.distributed.fsdp import fully_shard
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(15, 15) for _ in range(6)))
model[1].weight = model[0].weight
torch.nn.utils.parametrizations.weight_norm(model[2])
untied = (0, 2, 3, 4, 5)
right = {f"{at}.weight": np.linalg.svd(model[at].weight.detach())[1][::-1] for at in untied}
fully_shard(model)
live = rgcore.inspect(model, nulls=[], out="out")
assert sorted(live.fits.matrix) == list(right)
for run in (live, rgcore.inspect(model.state_dict(), nulls=[])):
    for name, values in right.items():
        np.testing.assert_allclose(run.spectrum(name) ** 0.5, values, atol=1e-5)
recorded = rgcore.Recorder(model, "recorded", nulls=[]).close()
for name, values in right.items():
    np.testing.assert_allclose(recorded.spectrum(name) ** 0.5, values, atol=1e-5)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_every_rank_can_inspect_a_sharded_model(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    Path("rank.py").write_text(RANK)
    ranks = [subprocess.Popen([sys.executable, "rank.py", rank]) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert rgcore.open_run("out").status == "complete"
