"""Power-law fits beside the `powerlaw` library."""

import numpy as np
from measuring import alone, median_seconds, versus

import rgcore
from _rg_bundled.rg_power_laws.uncertainty import intervals


def fits(repeat):
    import plain_spectra

    rng, fitter = np.random.default_rng(0), rgcore.choose("fitter", "clauset").build()

    def sample(size):
        return np.sort(np.concatenate([rng.random(size // 2), 1 + rng.pareto(1.5, size // 2)]))

    for size, target in ((512, "50x"), (5_000, "")):
        values = sample(size)
        plain_spectra.fit(values[:50]), rgcore.fit(values[:50])  # imports
        calls = (lambda v=values: plain_spectra.fit(v), lambda v=values: rgcore.fit(v))
        theirs, ours = median_seconds(*calls, repeat=repeat * (15 if size < 1000 else 1))
        yield versus(f"one fit of {size:,} values", theirs * 1e3, ours * 1e3, "ms", target)
    for size in (100_000, 1_000_000):
        values = sample(size)
        (seconds,) = median_seconds(lambda v=values: rgcore.fit(v), repeat=repeat)
        yield alone(f"rgcore.fit of {size:,} values", seconds * 1e3, "ms")
    values = sample(512)
    (seconds,) = median_seconds(lambda: intervals(values, fitter, 1000, rng), repeat=repeat)
    yield alone("1,000 bootstrap fits of 512 values", seconds, target="2 s")
