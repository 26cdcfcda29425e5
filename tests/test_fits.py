from pathlib import Path

import numpy as np
import plain_spectra as plain
import powerlaw
import pytest
from support import gaussian, refusal, rg_json

import rgcore

REFERENCE = Path(powerlaw.__file__).parent / "reference_data"
CLAUSET = {
    "blackouts": (230_000, 2.2726, 59),
    "cities": (52_457, 2.3700, 580),
    "fires": (6_324, 2.1636, 521),
    "flares": (323, 1.7884, 1_711),
    "quakes": (794.33, 1.6398, 11_697),
    "surnames": (111_919, 2.4932, 239),
}


def pareto(alpha, count, seed=0):
    return 1 + np.random.default_rng(seed).pareto(alpha - 1, count)


def by_definition(values, low=1.01, high=10):
    values, fits = np.sort(values), []
    for xmin in np.unique(values)[:-2]:
        tail = values[values >= xmin]
        alpha = 1 + len(tail) / np.log(tail / xmin).sum()
        ks = np.abs(1 - (tail / xmin) ** (1 - alpha) - np.arange(len(tail)) / len(tail)).max()
        if low <= alpha <= high:
            fits.append((ks, xmin, alpha))
    return min(fits, default=None)


@pytest.mark.parametrize("seed", range(30))
def test_pruning_is_exact(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(8, 900)
    values = [rng.lognormal(size=count), pareto(2.5, count, seed), rng.zipf(1.7, count)][seed % 3]
    ks, xmin, alpha = by_definition(values.astype(float))
    fit = rgcore.fit(values)
    assert (fit["xmin"], fit["alpha"], fit["ks"]) == pytest.approx((xmin, alpha, ks), rel=1e-9)


@pytest.mark.parametrize("name", CLAUSET)
def test_clauset_table(name):
    fit, (xmin, alpha, tail) = rg_json("fit", REFERENCE / f"{name}.txt"), CLAUSET[name]
    assert fit["xmin"] == pytest.approx(xmin, rel=1e-5)
    assert fit["alpha"] == pytest.approx(alpha, abs=6e-5)
    assert fit["n_tail"] == tail


@pytest.mark.parametrize(
    ("name", "plausible"),
    [("blackouts", True), ("cities", True), ("flares", True), ("quakes", False)],
)
def test_goodness_of_fit_reaches_the_published_conclusion(name, plausible):
    fit = rg_json("fit", REFERENCE / f"{name}.txt", "--bootstrap", 50)
    assert (fit["gof_p"] > 0.1) == plausible


def test_the_same_xmin_as_powerlaw_on_real_spectra(spec):
    run = rgcore.run(spec, "run", {"model.hidden": [96, 96], "analysis.nulls": []})
    rows = run.fits.query("status == 'ok' and step > 12")
    assert len(rows) >= 10
    for row in rows.itertuples():
        theirs = plain.fit(run.spectrum(row.matrix, row.spectrum, row.step))
        assert (row.xmin, row.alpha, row.ks) == pytest.approx(
            (theirs["xmin"], theirs["alpha"], theirs["ks"])
        )


@pytest.mark.parametrize("fitter", ["clauset", "powerlaw"])
def test_no_hidden_cap_and_no_preferred_unit(fitter):
    fit, tiny = (rgcore.fit(scale * pareto(5, 1000), fitter=fitter) for scale in (1, 1e-9))
    assert fit["alpha"] == pytest.approx(5, abs=0.35)
    assert (tiny["alpha"], tiny["n_tail"]) == (pytest.approx(fit["alpha"]), fit["n_tail"])


def test_a_hundred_thousand_values():
    assert rgcore.fit(pareto(2.5, 100_000))["alpha"] == pytest.approx(2.5, abs=0.02)


@pytest.mark.parametrize("fitter", ["clauset", "powerlaw"])
@pytest.mark.parametrize(
    ("values", "status"),
    [
        ([1, 2, 3], "few-values"),
        ([2.0] * 50, "degenerate"),
        ([*range(1, 50), np.inf], "non-finite"),
        (1 + 1e-3 * np.arange(50), "at-bound"),
    ],
)
def test_a_failed_fit_has_a_status_and_no_number(values, status, fitter):
    fit = rgcore.fit(values, fitter=fitter)
    assert (fit["status"], fit["alpha"], fit["xmin"]) == (status, None, None)


def test_uncertainty():
    fit = rgcore.fit(pareto(2.5, 2000), bootstrap=200)
    assert 2.35 < fit["alpha_low"] < 2.5 < fit["alpha_high"] < 2.8
    assert fit["xmin_low"] <= fit["xmin"] <= fit["xmin_high"]
    assert fit["lr_exponential"] > 0 and fit["lr_exponential_p"] < 0.01
    values = 1 + np.random.default_rng(0).exponential(size=5000)
    light = rgcore.fit(values, bootstrap=50, fitter={"use": "clauset", "alpha_max": 3})
    assert light["gof_p"] < 0.1 and light["lr_exponential"] < 0


def test_dropping_the_largest_reports_both_fits():
    values = np.append(pareto(3, 300), [1e6, 1e7])
    fit = rgcore.fit(values, drop_largest=2)
    assert fit["trimmed_alpha"] == rgcore.fit(values[:-2])["alpha"] != fit["alpha"]


VALUES = np.round(pareto(2.5, 60), 4)
LINES = [f"{value}" for value in VALUES]
SAVED = {
    "plain": "\n".join(LINES),
    "windows": "\ufeff" + "\r\n".join(["value", *LINES, "", ""]),
    "title and blanks": "My eigenvalues\n\nvalue\n" + "\n\n".join(LINES),
    "one line": ", ".join(LINES),
    "pandas": ",0\n" + "\n".join(f"{i},{x}" for i, x in enumerate(LINES)),
    "decimal comma": "name;value\n" + "\n".join(f"a;{x.replace('.', ',')}" for x in LINES),
    "tabs and quotes": '"name"\t"value"\n' + "\n".join(f'"a, b"\t"{x}"' for x in LINES),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form):
    Path("values.csv").write_text(SAVED[form], newline="")
    assert rg_json("fit", "values.csv") == rgcore.fit(VALUES)


def test_columns_and_npy():
    Path("two.csv").write_text("Step,Value\n" + "\n".join(f"{i},{x}" for i, x in enumerate(LINES)))
    assert "--column: Step, Value" in refusal("fit", "two.csv")
    np.save("values.npy", VALUES)
    assert rg_json("fit", "two.csv", "--column", "value") == rg_json("fit", "values.npy")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no numbers"),
        ("value\n#DIV/0!\n1\n2", "line 2"),
        ("1\n2\nx\n4", 'line 3: "x"'),
        ("1\ninf\n3", "line 2"),
        ("1\n2\nTotal,3", "line 3"),
    ],
)
def test_bad_text_is_named(text, cause):
    Path("values.txt").write_text(text)
    assert cause in refusal("fit", "values.txt")


def test_a_pickle_or_a_matrix_is_refused():
    np.save("objects.npy", np.array([{}], dtype=object))
    np.save("matrix.npy", gaussian(8, 8))
    assert "plain numbers" in refusal("fit", "objects.npy")
    assert "inspect" in refusal("fit", "matrix.npy")
