"""The contract of a spectrum that needs the model: three short runs, and their comparison."""

import tempfile
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from ..base.errors import RgError
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.draft import Draft
from ..spec.sections import Spec
from ..store.folder import RunFolder
from ..store.run import Run, open_run
from ..training.probing.stored import StoredModel
from ..training.start import Permissions, start
from ..writing.replay import analyze_run
from . import toy
from .expect import ContractError, expect, same_bits

_RUN = {
    "data": "toy:toy",
    "model": "toy:toy",
    "optimizer": "builtin:adamw",
    "capture": {"state": True},
    "train": {"steps": 4, "device": "cpu"},
    "analysis": {"every": 2, "spectra": [], "nulls": [], "metrics": [], "device": "cpu"},
}


def check_model_spectrum(chosen: Component, spec: dict[str, Any] | None = None) -> None:
    """It gives values, leaves the run alone, and gives the same values when it is added later."""
    registry = Registry.discover()
    registry.add("toy", lambda: toy)
    plain = Draft(_RUN | (spec or {}), "").check(Spec, registry)
    probed = attrs.evolve(plain, analysis=attrs.evolve(plain.analysis, spectra=(chosen,)))

    with tempfile.TemporaryDirectory() as scratch:
        live = RunFolder(Path(scratch, "live"))
        later = RunFolder(Path(scratch, "later"))
        try:
            start(probed, live, registry, Permissions())
            start(plain, later, registry, Permissions())
            _check_live(open_run(live.path), open_run(later.path))

            # Only the last step, so that a value which depends on the earlier samples shows.
            last = attrs.evolve(probed.analysis, every=plain.train.steps, steps=None)
            added = attrs.evolve(probed, analysis=last).for_analysis()
            analyze_run(later, added, registry, model=StoredModel(later, registry, is_trusted=True))
        except RgError as error:
            raise ContractError(str(error)) from error
        _check_same_values(live, later)


def _check_live(live: Run, plain: Run) -> None:
    rows = list(live.fits.itertuples())
    for row in rows:
        expect(row.status != "error", f"In a run, {row.reason}")
        expect(row.status != "non-finite", f"Its values for {row.matrix} are not finite.")
    expect(any(row.n_values for row in rows), "It gave no positive value for any matrix.")
    expect(
        same_bits(live.weights(), plain.weights()),
        "measure() changes the run. Does it write into the optimizer's state?",
    )


def _check_same_values(live: RunFolder, later: RunFolder) -> None:
    first = live.analysis(live.manifest().analysis)
    second = later.analysis(later.manifest().analysis)
    *_, (step, rows) = second.by_step()
    for row in rows:
        one = first.spectra(step).sample(row).values
        other = second.spectra(step).sample(row).values
        if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
            count = min(len(one), len(other))  # the smallest may be rounding, of either sign
            noise = 1e-5 * one.max(initial=0)
            agree = np.allclose(one[::-1][:count], other[::-1][:count], rtol=1e-3, atol=noise)
        else:
            agree = type(one) is type(other)
        expect(
            agree,
            f"Added to a finished run, it gives other values for {row.matrix}. Take all randomness "
            "from probe.rng, and keep nothing from one sample to the next.",
        )
