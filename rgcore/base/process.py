"""Settings for a process that is rg's own. The Python API leaves a user's process alone."""

import atexit
import gc
import os


def tune_process() -> None:
    """Call it before torch is imported. It changes speed, never a result."""
    gc.set_threshold(50_000, 20, 20)  # importing torch alone would set off hundreds of passes
    atexit.register(gc.freeze)  # and the exit a last one, over every object
    # By default an idle OpenMP thread spins for milliseconds, on a core that a worker needs.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
