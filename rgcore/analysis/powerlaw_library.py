"""Calls into `powerlaw`, which warns twice for every candidate."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

_ONE_AT_A_TIME = threading.Lock()  # warning filters belong to the whole process


@contextlib.contextmanager
def quiet_powerlaw() -> Iterator[Any]:
    with _ONE_AT_A_TIME, warnings.catch_warnings(), np.errstate(all="ignore"):
        import powerlaw

        warnings.simplefilter("ignore")
        yield powerlaw
