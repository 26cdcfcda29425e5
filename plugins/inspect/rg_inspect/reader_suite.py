"""The suite for readers."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from rgcore import Checkpoint, Component
from rgcore.base.errors import InputError
from rgcore.seams.writer import Index
from rgcore.testing.expect import ContractError, expect, gaussian, same_bits

from .reader import Reader

SHAPES = {"fc.weight": (24, 40), "blocks.0.experts": (3, 16, 8), "fc.bias": (24,)}
PARTS: list[Index] = [(), (1,), (-1,), (slice(1, 3),), (slice(None), slice(1, None, 2)), (2, 5)]


def check_reader(chosen: Component) -> None:
    reader = chosen.build()
    expect(isinstance(reader, Reader), "build() must return an rgcore.Reader.")
    tensors = {name: gaussian(*shape, seed=len(name)) for name, shape in SHAPES.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path = reader.write_sample(folder / "step-7", tensors)
        written = _contents(folder)
        expect(reader.claims(path), f"It does not claim its own {path.name}.")
        checkpoint = reader.open(path)
        _check_description(checkpoint, folder)
        _check_tensors(checkpoint, tensors)
        expect(_contents(folder) == written, "Reading changed or wrote a file.")

        (folder / "empty").mkdir()
        (folder / "notes.txt").write_text("no weights")
        for other in ("empty", "notes.txt"):
            expect(not reader.claims(folder / other), f'It claims "{other}", which is not its own.')
        expect(not reader.recognises(b"no weights"), "It recognises plain text.")
        expect(not reader.fetch(str(folder / "absent")), "It fetches a path that does not exist.")
        for file, data in written.items():
            for damage in (b"", data[: len(data) // 2], b"no weights\n" * 50):
                file.write_bytes(damage)
                if _is_refused(reader, path, tensors):
                    expect(file in checkpoint.files, f"It reads {file.name}, but `files` lacks it.")
            file.write_bytes(data)


def _contents(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _check_description(checkpoint: Checkpoint, folder: Path) -> None:
    expect(
        Path(checkpoint.label).is_relative_to(folder) and "step-7" in checkpoint.label,
        f'The label is "{checkpoint.label}". It must be the path, whose name may give the step.',
    )
    expect(checkpoint.step in (None, 7), f"It makes up a step, {checkpoint.step}.")
    expect(checkpoint.config.get("format"), 'config["format"] must name the format.')
    expect(all(file.is_file() for file in checkpoint.files), "`files` lists what is no file.")


def _check_tensors(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    listed = checkpoint.tensors
    expect(set(listed) == set(tensors), f"It lists {sorted(listed)}, not {sorted(tensors)}.")
    memories = [each.memory for each in listed.values() if each.memory]
    expect(len(set(memories)) == len(memories), "Different tensors have the same `memory`.")
    for name, tensor in tensors.items():
        stored = listed[name]
        found = (stored.shape, stored.dtype, stored.problem)
        expect(found == (tuple(tensor.shape), "float32", ""), f"{name} is listed as {found}.")
        parts = [index for index in PARTS if len(index) <= tensor.ndim] * 4
        with ThreadPoolExecutor(4) as pool:
            for index, part in zip(parts, pool.map(stored.read, parts), strict=True):
                expect(same_bits(part, tensor[index]), f"{name} reads back changed at {index}.")
    expert = listed["blocks.0.experts"].read((1,))
    expect(
        expert.untyped_storage().nbytes() <= 2 * expert.nbytes,
        "Reading a part of a tensor keeps the rest of it in memory.",
    )


def _is_refused(reader: Reader, path: Path, tensors: dict[str, Tensor]) -> bool:
    """With one file empty, cut short or overwritten. Only a file that it never reads may pass."""
    try:
        found = {name: each.read(()) for name, each in reader.open(path).tensors.items()}
    except InputError as error:
        expect("step-7" in str(error), f'"{error}" does not name the file.')
        return True
    except Exception as error:
        raise ContractError(f"A damaged file raises {error!r}, not InputError.") from error
    expect(same_bits(found, tensors), "A damaged file is read as if it were whole.")
    return False
