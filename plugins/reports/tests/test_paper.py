"""Figures for a paper hold the runs' own numbers."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from pages import known_model
from PIL import Image
from support import refusal, rg, train_toy

import rgcore


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two series of two checkpoints, in folders of the same name."""
    root, found = tmp_path_factory.mktemp("paper"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rg_reports.page.draw", lambda panel: b"<svg/>")
        for name, steeper in (("a", 1.0), ("b", 1.5)):
            models = known_model(2), known_model(steeper)
            options = {"spectra": "weight-esd", "null_draws": 1, "matrices": "layers.[0-2].*"}
            found[name] = rgcore.inspect(*models, out=root / name / "run", **options)
    return found


def lines(axes):
    return {x.get_label(): x.get_xydata() for x in axes.get_lines() if x.get_label()[0] != "_"}


def test_depth_has_a_line_for_each_type_or_for_each_run(runs):
    (axes,) = rgcore.figure(runs["a"], column="stable_rank", step=0).axes
    for kind, rows in runs["a"].fits.query("step == 0").groupby("type"):
        np.testing.assert_allclose(lines(axes)[kind], rows[["block", "stable_rank"]])
    figure = rgcore.figure([run.path for run in runs.values()], "depth", matrices="attn.*")
    assert [axes.get_title() for axes in figure.axes] == ["attn.q", "attn.v"]
    rows = runs["b"].fits.query("step == 1 and type == 'attn.q'")
    np.testing.assert_allclose(lines(figure.axes[0])["b/run"], rows[["block", "alpha"]])


def test_a_tail_is_the_share_of_values_at_least_as_large(runs):
    name = "layers.1.attn.q.weight"
    tail, density = rgcore.figure(runs, ["tail", "density"], matrices=name).axes
    for label, run in runs.items():
        values = run.spectrum(name)
        assert all(share == np.mean(values >= x) for x, share in lines(tail)[label])
        x, height = lines(density)[label].T
        assert height.sum() * np.log10(x[1] / x[0]) == pytest.approx(1)


def test_runs_side_by_side_share_their_scales(runs):
    one, other = (axes.images[0] for axes in rgcore.figure(runs, "map").axes)
    assert one.get_clim() == other.get_clim()
    assert sorted(other.get_array().ravel()) == sorted(runs["b"].fits.alpha)
    one, other = rgcore.figure(runs, "types").axes
    assert one.get_xlim() == other.get_xlim()


def test_a_metric_and_a_run_without_depth():
    run = train_toy("run")
    (loss,), (alpha,) = rgcore.figure("run", "metric").axes, rgcore.figure("run").axes
    np.testing.assert_allclose(lines(loss)["run"], run.metrics[["step", "val_loss"]])
    np.testing.assert_allclose(lines(alpha)["fc2.weight"], run.fits[["step", "alpha"]])
    assert "no depth to draw" in refusal("figure", "run", "--kind", "depth", "--out", "x.pdf")


def test_a_pdf_embeds_truetype_and_leaves_the_callers_settings(runs):
    with matplotlib.rc_context({"font.size": 30}):
        before = dict(dict.items(matplotlib.rcParams))  # raw, or it would choose a backend
        rgcore.figure({r"$\frac{$": runs["a"], "b": runs["b"]}, matrices="mlp.up").savefig("a.pdf")
        rg("figure", runs["a"].path, "--kind", "steps", "--width", 3, "--out", "new/b.PDF")
        assert dict(dict.items(matplotlib.rcParams)) == before
    for pdf in (Path("a.pdf").read_bytes(), Path("new/b.PDF").read_bytes()):
        assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf
    assert b"/MediaBox [ 0 0 216 " in pdf


@pytest.mark.parametrize("name", ["x.pdf", "x.svg", "x.png"])
def test_only_an_unedited_figure_of_our_own_is_replaced(runs, name):
    command = ("figure", runs["a"].path, "--out", name)
    path = Path(name)
    path.touch()
    rg(*command)
    first = path.read_bytes()
    rg(*command, "--width", 4)
    assert path.read_bytes() != first
    if name.endswith(".png"):
        Image.open(path).verify()  # the checksums

    for content in (first + b"an edit", b"someone's drawing"):
        path.write_bytes(content)
        assert "Delete it, or choose another --out" in refusal(*command)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kind", "dept"], 'Did you mean "depth"'),
        (["--column", "stable-rank"], 'Did you mean "stable_rank"'),
        (["--spectrum", "weights-esd"], 'Did you mean "weight-esd"'),
        (["--matrices", "conv*"], 'nothing matches "conv*"'),
        (["--step", 7], "The nearest is 1"),
        (["--kind", "metric"], 'no metric "val_loss"'),
        (["--width", "nan"], "inches"),
        (["--label", "a", "--label", "b"], "--label of its own"),
        (["--out", "x.docx"], ".pdf"),
        (["--kind", "tail"] * 3, "27 plots"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(runs, arguments, message):
    assert message in refusal("figure", runs["a"].path, "--out", "x.pdf", *arguments)
    assert not list(Path().iterdir())


def test_long_names_that_differ_in_the_middle_each_have_a_legend_entry(runs):
    labels = [f"a-long-name-of-a-run,lr={rate},with-a-long-ending" for rate in (0.1, 0.2)]
    named = dict(zip(labels, runs.values(), strict=True))
    (legend,) = rgcore.figure(named, "depth", matrices="attn.q").legends
    assert len({text.get_text() for text in legend.get_texts()}) == 2


def test_the_figure_of_a_diverged_job_says_so(capsys):
    with rgcore.Recorder(torch.nn.Linear(8, 8), "run") as recorder:
        recorder.step(loss=1.0)
        recorder.step(loss=np.nan, val_loss=np.nan)
    rgcore.figure("run", "metric", column="loss")
    assert "run diverged. The figure shows only" in capsys.readouterr().err
    with pytest.raises(rgcore.InputError, match=r"Every val_loss of .* is NaN or infinite"):
        rgcore.figure("run", "metric")
