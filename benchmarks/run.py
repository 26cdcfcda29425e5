"""Runs the benchmarks, each beside its baseline. Leave the machine otherwise idle.

python benchmarks/run.py [NAME...] [--repeat N]
"""

import argparse
import importlib
import sys
import traceback

import measuring  # noqa: F401  (it notes the environment as it is now)

from rgcore import print_table
from rgcore.base.process import tune_process

MODULES = {
    "pilot": "bench_pilot",
    "pilot_cuda": "bench_pilot",
    "startup": "bench_pilot",
    "fits": "bench_fits",
    "inspection": "bench_inspection",
    "agreement": "bench_inspection",
    "memory": "bench_inspection",
    "blocks": "bench_blocks",
    "blocks_135m": "bench_blocks",
    "blocks_8b": "bench_blocks",
    "quick": "bench_blocks",
    "quick_8b": "bench_blocks",
    "quick_8b_file": "bench_blocks",
    "gpt": "bench_gpt",
    "gpt_cuda": "bench_gpt",
    "llama": "bench_llama",
    "llama_135m": "bench_llama",
    "llama_135m_compiled": "bench_llama",
    "muon": "bench_muon",
    "curvature": "bench_curvature",
    "curvature_memory": "bench_curvature",
    "recorder": "bench_recorder",
    "recorder_cuda": "bench_recorder",
    "alerts": "bench_alerts",
    "watch": "bench_watch",
    "watch_pilot": "bench_watch",
    "watch_long": "bench_watch",
    "retraction": "bench_retraction",
    "retraction_cuda": "bench_retraction",
    "sweeps": "bench_sweeps",
    "scaling": "bench_scaling",
    "scaling_answers": "bench_answers",
    "findings_in_noise": "bench_findings",
    "findings_planted": "bench_findings",
    "findings_of_arms": "bench_findings",
    "calibration": "calibration",
    "release": "bench_release",
}


def run_one(name: str, repeat: int) -> bool:
    """Print its table, and return whether it succeeded. A failure keeps the rows before it."""
    rows = []
    try:
        benchmark = getattr(importlib.import_module(MODULES[name]), name)
        for row in benchmark(repeat):
            rows.append(row)
    except Exception:
        traceback.print_exc()
        return False
    finally:
        print_table(rows, title=name)
    return True


if __name__ == "__main__":
    tune_process()  # as the rg command does; the baselines that share this process get it too
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODULES))
    parser.add_argument("--repeat", type=int, default=1, help="rounds to take the median of")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(MODULES)
    if unknown:
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(MODULES)}")
    failed = [name for name in arguments.names or MODULES if not run_one(name, arguments.repeat)]
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")
