"""Kills a run at random moments, and checks that --resume ends exactly as an unbroken run does.

python benchmarks/kills.py [KILLS] [--seed N]
"""

import argparse
import hashlib
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from measuring import RG, ROOT, settings

import rgcore

# So that much of the time goes to checkpoints and analysis.
BUSY = {
    "model.hidden": "[96,96]",
    "train.max_steps": 120,
    "train.checkpoint_every": 7,
    "train.eval_every": 20,
    "analysis.every": 4,
    "analysis.spectra": '["weight-esd", {use="core-flow", lag=3}]',
}
KILLS_IN_A_RUN = 3


def fingerprint(folder):
    """Everything that must not depend on how a run got to its end."""
    run, folder = rgcore.open_run(folder), Path(folder)
    files = ("final.safetensors", "best.safetensors", "metrics.csv", "fits.csv", "summary.csv")
    found = {name: (folder / name).read_bytes() for name in files}
    found |= {file.name: file.read_bytes() for file in folder.glob("captures/index.jsonl")}
    found |= {f"{f.parent.name}/{f.name}": f.read_bytes() for f in folder.glob("captures/*/c.*")}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in found.items()}
    return hashes | {"status": run.status}


def _launch(command, out):
    """Returns once the process has begun to write: before that, a kill proves nothing."""

    def stamp():
        return manifest.exists() and manifest.stat().st_mtime_ns

    manifest = out / "manifest.json"
    before = stamp()
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([*command, "--out", out], **silent)
    while stamp() == before and process.poll() is None:
        time.sleep(0.002)
    return process


def survive(arguments, kills, seed, folder):
    """Raises AssertionError at the first difference. Returns the steps that the kills hit."""
    command, rng, hit = [*RG, "run", *map(str, arguments), "--resume"], random.Random(seed), []
    process, started = _launch(command, folder / "whole"), time.monotonic()
    assert process.wait() == 0
    seconds, expected = time.monotonic() - started, fingerprint(folder / "whole")
    while len(hit) < kills:
        out = Path(tempfile.mkdtemp(dir=folder))
        for _ in range(min(KILLS_IN_A_RUN, kills - len(hit))):
            process = _launch(command, out)
            time.sleep(rng.uniform(0, seconds / 2))
            process.kill()
            if process.wait() == 0:
                break
            hit.append(rgcore.open_run(out).manifest["step"])
        subprocess.run([*command, "--out", out], check=True, capture_output=True)
        found = fingerprint(out)
        assert found == expected, [
            key for key in found | expected if found.get(key) != expected.get(key)
        ]
    return hit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        spec = [ROOT / "specs/mnist_muon.toml", *settings(BUSY)]
        steps = survive(spec, options.kills, options.seed, Path(scratch))
    print(f"All {len(steps)} kills resumed to the same bytes.")
    print("Kills by last checkpoint:", dict(sorted(Counter(steps).items())))
