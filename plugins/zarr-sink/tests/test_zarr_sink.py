import numpy as np
import pytest
import torch

import rgcore
import rgcore.testing

STEPS = {step: torch.arange(600.0).reshape(20, 30) + step for step in (0, 1, 3)}


def open_sink(folder):
    return rgcore.choose("sink", "tensorstore").build(folder)


@pytest.fixture
def folder(tmp_path):
    sink = open_sink(tmp_path / "captures")
    for step, tensor in STEPS.items():
        sink.append(step, {"w": tensor})
    sink.close()
    return tmp_path / "captures"


def test_keeps_the_contract():
    rgcore.testing.check("sink", "tensorstore")


def test_zarr_python_reads_the_captures(folder):
    array = pytest.importorskip("zarr").open_group(folder, mode="r")["w"]
    assert array.shape == (4, 20, 30) and np.isnan(array[2]).all()
    assert all(np.array_equal(array[step], tensor) for step, tensor in STEPS.items())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda chunk: chunk.unlink(), "is missing"),
        (lambda chunk: chunk.write_bytes(b"?" + chunk.read_bytes()[1:]), "fails its checksum"),
        (lambda chunk: chunk.with_name("c.0.0.0").replace(chunk), "holds other data"),
    ],
)
def test_damage_is_named_and_spares_the_other_steps(folder, damage, cause):
    damage(folder / "w/c.1.0.0")
    with pytest.raises(rgcore.DamagedError, match=f"w at step 1 {cause}"):
        open_sink(folder).read(1, "w")
    assert open_sink(folder).read(3, "w").equal(STEPS[3])


def test_forgetting_everything_leaves_only_a_users_files(folder):
    (mine := folder / "w/notes.txt").write_text("mine")
    open_sink(folder).forget_after(-1)
    assert [file for file in folder.rglob("*") if file.is_file()] == [mine]
