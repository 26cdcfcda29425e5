"""The host stands without its applications, and a third party can publish what they do."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import attrs
import click
import pytest
from support import ROOT, gaussian, refusal, rg, rg_json, sets, train_toy

import rgcore
import rgcore.testing
from rgcore.plugin.registry import Registry

APPLICATIONS = "inspect,recorder,reports,studies,scaffold"
SHORT = sets("train.steps=6", "analysis.spectra=[weight-esd]", "analysis.matrices=[fc2.weight]")


@pytest.fixture
def install(monkeypatch):
    """Makes objects with hooks count as installed plugins."""
    added = {}
    discover = Registry.discover

    def discover_with_added():
        registry = discover()
        for name, plugin in added.items():
            registry.add(name, lambda plugin=plugin: plugin, "third-party")
        return registry

    monkeypatch.setattr(Registry, "discover", discover_with_added)
    return added.__setitem__


@pytest.fixture
def run_card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/run-card")
    return importlib.import_module("rg_run_card")


def hooks(**answers):
    def hook(answer):
        return rgcore.hookimpl(lambda: answer)

    return SimpleNamespace(**{name: hook(answer) for name, answer in answers.items()})


def test_with_every_application_disabled_a_run_writes_the_same_tables(spec, monkeypatch):
    rg("run", spec, "--out", "whole", *SHORT)
    monkeypatch.setenv("RG_DISABLE_PLUGINS", APPLICATIONS)
    shown = rg("run", spec, "--out", "bare", *SHORT).stdout
    assert "fc2.weight" in shown
    assert Path("whole/report.html").exists() and not Path("bare/report.html").exists()
    for name in ("fits.csv", "summary.csv", "final.safetensors"):
        assert Path("bare", name).read_bytes() == Path("whole", name).read_bytes()
    assert list(rgcore.open_run("bare").metrics.step) == [0, 5, 6]
    assert Path("bare/metrics.csv").exists()
    assert '"studies" is disabled' in refusal("sweep", spec)


def test_the_example_adds_a_file_by_its_own_table_of_the_spec(run_card):
    run = train_toy("run", {"card": {"title": "Mine", "digits": 4}}, run_card)
    alpha = run.fits.alpha.iloc[-1]
    assert Path("run/card.md").read_text().splitlines() == [
        "# Mine",
        "",
        "This training is complete.",
        "",
        f"- fc2.weight, weight-esd: alpha is {alpha:.4f} at step 12.",
    ]


def test_the_example_adds_its_file_to_an_inspection_too(run_card, install):
    install("run-card", run_card)
    rgcore.inspect({"fc.weight": gaussian(40, 60)}, out="seen", nulls=[])
    assert Path("seen/card.md").read_text().startswith("# seen\n\nThis inspection is complete.")


def test_a_plugins_table_is_checked_like_the_hosts(run_card, install, spec):
    assert "card is not an option of a spec" in refusal("check", spec, *sets("card.title=a"))
    install("run-card", run_card)
    problems = refusal("check", spec, *sets("card.titel=a", "card.digits=11"))
    assert 'card.titel is not an option of [card]. Did you mean "title"?' in problems
    assert "card.digits must be at most 10" in problems


def test_a_third_party_declares_a_kind_and_another_offers_one(install):
    @attrs.frozen(kw_only=True)
    class Scaled:
        """Multiplies."""

        factor: float = rgcore.option(2.0, "By how much.", gt=0)

        def build(self):
            return lambda value: self.factor * value

    checked = []
    kind = rgcore.Kind(hook="rg_scorers", check=lambda chosen: checked.append(chosen.label))
    install("scoring", hooks(rg_kinds={"scorer": kind}))
    install("scaled", hooks(rg_scorers={"scaled": Scaled}))

    assert rgcore.installed("scorer") == ["scaled"]
    assert rgcore.choose("scorer", {"use": "scaled", "factor": 3}).build()(5) == 15
    assert rg_json("list-plugins", "scaled")[0]["components"][0]["kind"] == "scorer"
    rgcore.testing.check("scorer", "scaled")
    assert checked == ["scaled"]


def test_a_third_party_publishes_a_command_that_compares_runs(install):
    @click.command()
    @click.argument("folders", nargs=-1)
    def best(folders):
        """Name the run with the lowest validation loss."""
        losses = {folder: rgcore.open_run(folder).metrics.val_loss.iloc[-1] for folder in folders}
        rgcore.print_json(min(losses, key=losses.get))

    train_toy("frozen", {"optimizer.lr": 1e-9, "analysis.nulls": []})
    train_toy("learning", {"optimizer.lr": 1e-2, "analysis.nulls": []})
    install("ranking", hooks(rg_commands={"best": best}))
    assert rg("best", "frozen", "learning").stdout == '"learning"\n'
    assert "is not a run" in refusal("best", "frozen", ".")
