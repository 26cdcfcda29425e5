"""One bfloat16 block of a Llama: rg's API beside WeightWatcher's and diffract's, on the CPU.

diffract needs Python 3.12. Set DIFFRACT_PYTHON to an interpreter that has torch, safetensors,
pandas and "diffract-core[taichi]==0.3.1"; taichi is its fast fitter.
"""

import json
import math
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
from measuring import RG, ROOT, process
from safetensors.torch import save_file

import rgcore

# A tool, and whether it has its nulls: rg's defaults with the traps, or the others' one shuffle.
CASES = [("weightwatcher", 0), ("diffract", 0), ("rg", 0), ("rg", 1)]
SHUFFLING_PEERS = [("weightwatcher", 1), ("diffract", 1)]  # too slow for the larger blocks
QUICK_CASES = [("weightwatcher", 0), ("rg --quick", 0)]
# The width, the size of the keys, and the MLP's hidden size.
LLAMA_1B = (2048, 512, 8192)
LLAMA_8B = (4096, 1024, 14336)
VOCABULARY = 128_256
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def heavy_tailed(rows, columns, generator):
    """Gaussian noise, and a quarter as many directions whose squares have a tail of exponent 3."""
    count = min(rows, columns) // 4
    noise, left, right = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, columns), (rows, count), (count, columns))
    )
    edge = rows**0.5 + columns**0.5  # the noise's largest singular value
    sigma = edge * (count / torch.arange(1, count + 1)) ** 0.25
    return (0.02 * (noise + left * sigma @ right / (rows * columns) ** 0.5)).bfloat16()


def block_shapes(width, keys, hidden):
    square = (width, width)
    narrow = (keys, width)
    tall = (hidden, width)
    shapes = {"q": square, "k": narrow, "v": narrow, "o": square}
    shapes |= {"gate": tall, "up": tall, "down": (width, hidden)}
    return {f"{name}_proj": shape for name, shape in shapes.items()}


def block(*sizes):
    generator = torch.Generator().manual_seed(0)
    return {name: heavy_tailed(*shape, generator) for name, shape in block_shapes(*sizes).items()}


def _write(file, sizes):
    """Returns each matrix's alpha and spectral norm, computed in float64 from the stored values."""
    weights = block(*sizes)
    save_file(weights, file)
    exact = {"alpha": {}, "spectral_norm": {}}
    for name, matrix in weights.items():
        eigenvalues = _eigenvalues(matrix)
        exact["alpha"][name] = rgcore.fit(eigenvalues.numpy())["alpha"]
        exact["spectral_norm"][name] = eigenvalues[-1].sqrt().item()
    return exact


def _eigenvalues(matrix):
    """Of W W^T, ascending."""
    wide = matrix.double() if matrix.shape[0] <= matrix.shape[1] else matrix.double().T
    return torch.linalg.eigvalsh(wide @ wide.T)


def _once(python, tool, file, nulls, exact):
    """The seconds, the peak memory, and the largest errors of alpha and of the spectral norm."""
    script = ROOT / "benchmarks" / "block_tools.py"
    finished = process("env", "CUDA_VISIBLE_DEVICES=", python, script, tool, file, nulls)
    found = json.loads(finished.output.splitlines()[-1])
    errors = [_largest_error(found.get(figure), values) for figure, values in exact.items()]
    return found["seconds"], finished.megabytes, *errors


def _largest_error(found, exact):
    """NaN if the tool does not give the figure."""
    if found is None:
        return math.nan
    return float(np.max([abs(found[name] / value - 1) for name, value in exact.items()]))


def _in_digits(error):
    return "" if math.isnan(error) else f"{error:.1e}"


def compare(sizes, repeat, cases=CASES):
    pythons = dict.fromkeys(("rg", "rg --quick", "weightwatcher"), sys.executable)
    if os.environ.get("DIFFRACT_PYTHON"):
        pythons["diffract"] = os.environ["DIFFRACT_PYTHON"]
    elif ("diffract", 0) in cases:
        rgcore.note("diffract is left out, since DIFFRACT_PYTHON names no interpreter for it.")
    rounds = {case: [] for case in cases if case[0] in pythons}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "block.safetensors")
        exact = _write(file, sizes)
        for _ in range(repeat):
            for (tool, nulls), results in rounds.items():
                results.append(_once(pythons[tool], tool, file, nulls, exact))
    medians = {case: list(map(median, zip(*x, strict=True))) for case, x in rounds.items()}
    for (tool, nulls), (seconds, megabytes, alpha_error, norm_error) in medians.items():
        theirs = medians["weightwatcher", 0][0]
        yield {
            "tool": tool,
            "nulls": "yes" if nulls else "no",
            "seconds": seconds,
            "against plain WeightWatcher": f"{theirs / seconds:.2f}x",
            "peak MB": round(megabytes),
            "largest error of alpha": _in_digits(alpha_error),
            "of the spectral norm": _in_digits(norm_error),
        }


def blocks(repeat):
    """Llama 3.2 1B. The targets: 6x WeightWatcher, 2.5x with nulls, and alpha within 1e-3."""
    return compare(LLAMA_1B, repeat)


def blocks_135m(repeat):
    return compare((576, 192, 1536), repeat, CASES + SHUFFLING_PEERS)


def blocks_8b(repeat):
    return compare(LLAMA_8B, repeat)


def quick(repeat):
    """Llama 3.2 1B. The targets: 20x WeightWatcher, and spectral norms within 1e-3."""
    return compare(LLAMA_1B, repeat, QUICK_CASES)


def quick_8b(repeat):
    """Llama 3 8B. The target is 50x."""
    return compare(LLAMA_8B, repeat, QUICK_CASES)


def quick_8b_file(repeat):
    """The whole command on 16 GB of weights. The targets: under 120 s and 3,000 MB on two cores.

    The weights are Gaussian noise, which is the slowest case, since its top values crowd. Set
    BLOCKS to a number under 32 for a shorter model, and TMPDIR to choose where the file goes.
    """
    n_blocks = int(os.environ.get("BLOCKS", 32))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        exact = _write_model(file, n_blocks)
        os.sync()  # so that the command does not pay for these writes
        out = Path(folder, "out")
        command = [*RG, "inspect", file, "--quick", "--device", "cpu", "--out", out, "--overwrite"]
        rounds = [process(*command) for _ in range(repeat)]
        found = {row["matrix"]: row["spectral_norm"] for row in rgcore.open_run(out).rows("health")}
        yield {
            "GB": file.stat().st_size / 1e9,
            "matrices": len(found),
            "seconds": median(finished.seconds for finished in rounds),
            "peak MB": round(median(finished.megabytes for finished in rounds)),
            "largest error of the spectral norm": _in_digits(_largest_error(found, exact)),
        }


def _write_model(file, n_blocks):
    """Returns the spectral norms of the attention's matrices, which are quick to get exactly.

    Every block holds the same numbers, and the file is written a tensor at a time, so this takes
    about as long as the disk does.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(shape):
        return torch.randn(shape, generator=generator, dtype=torch.float32).mul_(0.02).bfloat16()

    one_block = {name: noise(shape) for name, shape in block_shapes(*LLAMA_8B).items()}
    tensors = {}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = noise((VOCABULARY, LLAMA_8B[0]))
    largest = {name: _eigenvalues(one_block[name])[-1].sqrt().item() for name in ATTENTION}
    exact = {}
    for index in range(n_blocks):
        for kind, matrix in one_block.items():
            name = f"model.layers.{index}.{kind}.weight"
            tensors[name] = matrix
            if kind in ATTENTION:
                exact[name] = largest[kind]
    _stream_safetensors(file, tensors)
    return exact


def _stream_safetensors(file, tensors):
    """The library's own writer refuses tensors that share their memory."""
    header = {}
    offset = 0
    for name, tensor in tensors.items():
        end = offset + tensor.nbytes
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            stream.write(tensor.view(torch.uint8).numpy().data)
