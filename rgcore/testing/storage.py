"""The suite for sinks."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ..base.errors import DamagedError
from ..contracts.analysis import Sink
from ..plugin.options import Component
from .expect import ContractError, expect, gaussian, same_bits

NAMES = ("fc1.weight", "blocks/0:grad", "../s")


def _tensors(step: int) -> dict[str, Tensor]:
    awkward = torch.tensor([0.0, -0.0, 1e-310, torch.inf, torch.nan, step], dtype=torch.float64)
    values = (gaussian(48, 64, seed=step), gaussian(3, 4, 5, seed=step).half(), awkward)
    return dict(zip(NAMES, values, strict=True))


def _check_whole(sink: Sink, steps: dict[int, int], when: str) -> None:
    """`steps` has the seed that each step was written from."""
    contents = sink.contents()
    expect(set(contents) <= set(steps), f"{when}, it lists steps {sorted(contents)}.")
    for step, names in contents.items():
        expect(set(names) == set(NAMES), f"{when}, step {step} is listed but not whole.")
        try:
            found = {name: sink.read(step, name) for name in names}
        except Exception as error:
            raise ContractError(f"{when}, step {step} is listed but cannot be read.") from error
        expect(same_bits(found, _tensors(steps[step])), f"{when}, step {step} reads back changed.")


def check_sink(chosen: Component) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run", "captures")
        folder.parent.mkdir()
        sink = chosen.build(folder)
        steps = {step: step for step in (0, 1, 5, 2000)}
        expect(sink.contents() == {} and not folder.exists(), "Building it wrote something.")
        for step in steps:
            sink.append(step, _tensors(step))
            _check_whole(chosen.build(folder), steps, "Before a commit")
        sink.commit()
        expect(
            set(chosen.build(folder).contents()) == set(steps), "A committed step is not listed."
        )
        sink.close()
        _check_whole(chosen.build(folder), steps, "After a commit")
        expect(list(folder.parent.iterdir()) == [folder], "It wrote outside its folder.")

        copied = Path(scratch, "copy")
        copy = chosen.build(copied)
        chosen.build(folder).copy_to(copy)
        copy.close()

        resumed = chosen.build(folder)
        resumed.forget_after(1)
        expect(
            set(chosen.build(folder).contents()) == {0, 1}, "forget_after(1) must leave 0 and 1."
        )
        resumed.append(5, _tensors(99))
        resumed.close()
        expect(set(chosen.build(folder).contents()) == {0, 1, 5}, "A resumed append is not listed.")
        _check_whole(chosen.build(folder), {0: 0, 1: 1, 5: 99}, "After a resume")
        expect(set(chosen.build(copied).contents()) == set(steps), "A copy lacks some steps.")
        _check_whole(chosen.build(copied), steps, "In a copy from before the resume")
        _check_damage(chosen, folder, {0: 0, 1: 1, 5: 99})


def _check_damage(chosen: Component, folder: Path, steps: dict[int, int]) -> None:
    file = max((f for f in folder.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    sink = chosen.build(folder)
    for step, seed in steps.items():
        try:
            found = {name: sink.read(step, name) for name in NAMES}
        except DamagedError:
            continue
        expect(
            same_bits(found, _tensors(seed)), "A flipped bit was read as data, not DamagedError."
        )
