from pathlib import Path

import pandas as pd
import pytest
from made_sweeps import SEEDS, around, make_sweep, rewrite
from support import rg


def set_tail_excess(arm, values):
    for seed, value in zip(SEEDS, values, strict=True):

        def change(line, value=value):
            for row in line["rows"]:
                row["measured"]["tail_excess"] = float(value)
            return line

        rewrite(Path("sw", arm, f"seed-{seed}", "analysis/1/fits.jsonl"), change)


@pytest.mark.parametrize(("gap", "is_told"), [(0.001, False), (0.1, True)])
def test_a_detectable_gap_in_tail_excess_is_told_only_if_it_is_notable(gap, is_told):
    make_sweep({"a": {0.1: around(1.0, 1)}, "b": {0.1: around(2.0, 2)}})
    set_tail_excess("a", around(0.2, 3, spread=1e-6))
    set_tail_excess("b", around(0.2 + gap, 4, spread=1e-6))
    rg("compare", "sw")

    contrasts = pd.read_csv("sw/comparison/contrasts.csv").set_index("metric")
    assert contrasts.loc["weight-esd:tail_excess", "p"] < 1e-4
    findings = " ".join(pd.read_csv("sw/comparison/findings.csv").text)
    assert ("a end with lighter tails than those of b" in findings) == is_told
    assert ("tails" in findings) == is_told


def test_the_widest_gap_in_tail_excess_is_told_rather_than_the_surest():
    make_sweep({name: {0.1: around(loss, loss)} for loss, name in enumerate("abc", 1)})
    set_tail_excess("a", around(0.0, 4, spread=1e-6))
    set_tail_excess("b", around(0.1, 5, spread=1e-6))
    set_tail_excess("c", around(0.9, 6, spread=1e-3))
    rg("compare", "sw")
    findings = pd.read_csv("sw/comparison/findings.csv").set_index("kind")
    assert findings.loc["spectra", "where"] == "a, c"
