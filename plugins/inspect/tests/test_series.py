"""Which checkpoints make a series, in what order and at which steps; and the readers' suite."""

import json
from pathlib import Path

import attrs
import pytest
import torch
from support import gaussian, plugin

import rgcore
from rg_inspect import state_dicts
from rg_inspect.series import open_checkpoints
from rgcore import Checkpoint, InputError, StoredTensor
from rgcore.plugin.registry import Registry
from rgcore.testing import ContractError, check


class Lists(rgcore.Reader):
    """A third party's format: nested lists in JSON."""

    suffixes = (".lists",)

    def open(self, path):
        try:
            state = {name: torch.tensor(x) for name, x in json.loads(path.read_text()).items()}
        except ValueError as error:
            raise InputError(f"{path} is damaged.") from error
        tensors = {name: self.stored(tensor) for name, tensor in state.items()}
        return attrs.evolve(Checkpoint.of(str(path), tensors, [path]), config={"format": "lists"})

    def stored(self, tensor):
        return StoredTensor(tuple(tensor.shape), "float32", lambda index: tensor[index].clone())

    def write_sample(self, stem, tensors):
        path = stem.with_name(f"{stem.name}.lists")
        path.write_text(json.dumps({name: tensor.tolist() for name, tensor in tensors.items()}))
        return path


@pytest.fixture(scope="module")
def registry():
    found = Registry.discover()
    found.add("third-party", lambda: plugin(reader={"lists": Lists()}))
    return found


@pytest.fixture
def steps(registry):
    def by_name(*weights):
        found = open_checkpoints(weights, registry)
        assert list(found) == sorted(found)
        return {each.label.removeprefix("run/"): step for step, each in found.items()}

    return by_name


def save(names, stored=None):
    for at, name in enumerate(names):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        step = {"step": stored[at]} if stored else {}
        torch.save({"model": {"w": gaussian(3, 4)}} | step, Path("run", name))
    return [f"run/{name}" for name in names]


@pytest.mark.parametrize(
    "expected",
    [
        {"loss=2.13-step=90.ckpt": 90, "loss=1.5-step=200.ckpt": 200},
        {"epoch=0-step=9.ckpt": 9, "epoch=0-step=10.ckpt": 10},
        {"epoch=1-acc=91.ckpt": 1, "epoch=2-acc=95.ckpt": 2},
        {"net_9_acc_91.pt": 9, "net_10_acc_95.pt": 10},
        {"weights.09-0.53.pt": 9, "weights.10-0.41.pt": 10},
        {"gpt2_1_500.pt": 500, "gpt2_2_1000.pt": 1000},
        {"9.pth.tar": 9, "10.pth.tar": 10},
        {"step50k.pt": 50_000, "step100k.pt": 100_000},
        {"iter_0009/net.pt": 9, "iter_0010/net.pt": 10},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_steps_in_names(expected, steps):
    paths = save(expected)
    assert steps("run") == steps(*paths) == steps(*sorted(paths)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("loss=2.13.pt", "loss=1.55.pt"),
        ("val_loss_213.pt", "val_loss_155.pt"),
        ("a_1_90.pt", "a_2_80.pt"),
        ("start.pt", "end.pt"),
        ("net_rank0.pt", "net_rank1.pt"),
        ("net-70m.pt", "net-160m.pt"),
        ("seed1/net.pt", "seed2/net.pt"),
    ],
    ids=lambda names: names[0],
)
def test_an_unsafe_guess_is_refused_and_an_order_can_be_given(names, steps):
    paths = save(names)
    with pytest.raises(InputError, match="oldest first"):
        steps("run")
    assert steps(*paths) == {names[0]: 0, names[1]: 1}


def test_stored_steps_come_first(steps):
    paths = save(["epoch1.pt", "epoch2.pt", "last.pt", "best.pt"], [50, 100, 120, 50])
    assert steps("run") == {"epoch1.pt": 50, "epoch2.pt": 100, "last.pt": 120}
    assert steps(paths[2]) == {"last.pt": 120}
    assert steps(paths[1], paths[0]) == {"epoch2.pt": 0, "epoch1.pt": 1}
    assert steps(paths[0], paths[0]) == {"epoch1.pt": 1}
    save(["epoch1.pt"], [110])  # a counter within the epoch
    with pytest.raises(InputError, match="order of steps"):
        steps("run")


def test_a_glob_with_an_unnumbered_file_puts_9_before_10(steps):
    paths = save(["net_10.pt", "net_9.pt", "net_last.pt"])
    assert steps(*paths) == {"net_9.pt": 0, "net_10.pt": 1, "net_last.pt": 2}


def test_a_folder_holds_one_series(steps, capsys):
    save(["net_1.pt", "net_2.pt", "optimizer_1.pt", "best.pt"])
    Path("run/tokens.bin").write_bytes(bytes(99))
    assert steps("run") == {"net_1.pt": 1, "net_2.pt": 2}
    said = capsys.readouterr().err
    assert "best.pt" in said and "tokens.bin" in said
    save(["ema_1.pt"])
    with pytest.raises(InputError, match=r"more than one series \(ema_N.pt, net_N.pt\)"):
        steps("run")


def test_a_third_partys_files_are_a_series(steps):
    Path("run").mkdir()
    for step in (9, 10):
        Lists().write_sample(Path(f"run/net-{step}"), {"w": gaussian(3, 4)})
    save(["net-9.pt"])
    assert steps("run") == {"net-9.lists": 9, "net-10.lists": 10}


def test_a_broken_reader_stops_no_other(capsys):
    broken = attrs.make_class("Broken", [], class_body={"build": lambda self: 1 / 0})
    (registry := Registry.discover()).add("other", lambda: plugin(reader={"broken": broken}))
    assert list(open_checkpoints(save(["step-3.pt"]), registry)) == [3]
    assert 'reader "broken" of plugin "other" is broken' in capsys.readouterr().err


def test_a_list_of_states_is_a_series(steps):
    first, second = ({"w": gaussian(3, 4, seed=seed)} for seed in (0, 1))
    assert steps([first, second]) == steps(first, second) == {"dict 0": 0, "dict 1": 1}
    assert steps([first | {"step": 5}, second | {"step": 8}]) == {"dict 0": 5, "dict 1": 8}
    assert steps([first["w"], second["w"]]) == {"list": 0}


def test_a_state_may_refer_to_itself_but_not_without_limit(monkeypatch):
    state = {"w": gaussian(3, 4)}
    state["again"] = state
    assert list(Checkpoint.of("state", state).tensors) == ["w"]
    for _ in range(60):
        state = [state, state]
    monkeypatch.setattr(state_dicts, "MAX_REPEATS", 1000)
    with pytest.raises(InputError, match="repeats over 1,000 entries"):
        Checkpoint.of("state", state)


def changed(**fields):
    return {"open": lambda self, path: attrs.evolve(Lists.open(self, path), **fields)}


def reading(read):
    def stored(self, tensor):
        return StoredTensor(tuple(tensor.shape), "float32", lambda index: read(tensor, index))

    return {"stored": stored}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"claims": lambda self, path: True}, "not its own"),
        ({"suffixes": (".other",)}, "does not claim"),
        (changed(files=()), "`files` lacks it"),
        (changed(label="model"), "must be the path"),
        (changed(step=0), "makes up a step"),
        (changed(tensors={}), "It lists"),
        (reading(lambda tensor, index: tensor), "reads back changed"),
        (reading(lambda tensor, index: tensor[index]), "keeps the rest"),
        ({"open": lambda self, x: json.loads(x.read_text()) and Lists.open(self, x)}, "InputError"),
    ],
)
def test_the_suite_catches_a_faulty_reader(fault, words):
    def config(reader):
        return plugin(reader={"x": reader}).rg_readers()["x"]()

    check("reader", config(Lists()))
    with pytest.raises(ContractError, match=words):
        check("reader", config(type("Faulty", (Lists,), fault)()))
