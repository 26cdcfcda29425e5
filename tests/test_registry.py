import importlib
import pickle
import sys
from types import SimpleNamespace

import pytest
from support import plugin, refusal, rg, rg_json, train_toy

import rgcore
from rg_builtin.spectra import UpdateEsd
from rgcore.plugin.registry import Registry


def fails_to_import():
    raise ImportError("No module named 'nothing'")


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (fails_to_import, "No module named 'nothing'"),
        (lambda: SimpleNamespace(rg_spectrum=rgcore.hookimpl(lambda: None)), 'mean "rg_spectra"'),
        (lambda: SimpleNamespace(rg_spectra=dict), "lacks the decorator"),
        (lambda: SimpleNamespace(RG_API_VERSION=2), "written for plugin API 2"),
        (lambda: SimpleNamespace(RG_API_VERSION=(1, 99)), "written for plugin API 1.99"),
        (lambda: SimpleNamespace(rg_nulls=rgcore.hookimpl(lambda: {"x": 1})), "not an attrs class"),
    ],
)
def test_a_broken_plugin_stops_only_its_users(load, cause, spec, monkeypatch):
    registry = Registry.discover()
    registry.add("bad", load)
    monkeypatch.setattr(Registry, "discover", lambda: registry)
    listed = rg_json("list-plugins")[-1]
    assert listed["status"] == "broken" and cause in listed["error"]
    rg("check", spec)
    assert cause in refusal("check", spec, "--set", "analysis.spectra=[its-own]")


def test_a_clash_names_both_and_a_prefix_picks_one():
    extra = plugin(spectrum={"weight-esd": UpdateEsd()})
    with pytest.raises(rgcore.InputError, match='"builtin:weight-esd" or "extra:weight-esd"'):
        train_toy("clash", {}, extra)
    run = train_toy(
        "run", {"analysis.spectra": ["extra:weight-esd"], "analysis.metrics": []}, extra
    )
    assert list(run.fits.step_before) == [3, 7, 11]


def test_a_plugin_can_be_switched_off(spec, monkeypatch):
    monkeypatch.setenv("RG_DISABLE_PLUGINS", "muon, ngb-gpt")
    assert '"muon" is disabled' in refusal("check", spec)


def test_options_are_listed():
    (component,) = rg_json("list-plugins", "adamw")[0]["components"]
    assert component["options"][0] == {
        "option": "lr",
        "takes": "a number",
        "default": "0.001",
        "meaning": "Peak learning rate.",
    }
    assert 'mean "muon"' in refusal("list-plugins", "moun")


LAZY = """
from typing import TYPE_CHECKING
import rgcore

if TYPE_CHECKING:
    import only_for_types
try:
    import has_a_fallback
except ImportError:
    pass

def build():
    import numpy
    from absent_library.part import thing
    rgcore.require("absent_extra", "extra")
"""


def test_a_missing_library_and_a_shared_name_are_listed(tmp_path, monkeypatch):
    (tmp_path / "lazy_plugin.py").write_text(LAZY)
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry()
    registry.add("lazy", lambda: importlib.import_module("lazy_plugin"))
    registry.add("twin", lambda: plugin(null={"a": None}), "first-package")
    registry.add("twin", lambda: plugin(null={"b": None}), "second-package")
    registry.add("rival", lambda: plugin(null={"a": None}))
    registry.add("sound", lambda: plugin(spectrum={"a": None}))
    monkeypatch.setattr(Registry, "discover", lambda: registry)
    lazy, first, second, rival, sound = rg_json("list-plugins")
    assert lazy["status"] == "incomplete"
    assert lazy["problems"][0].endswith("installed: absent_extra, absent_library.")
    assert first["status"] == second["status"] == rival["status"] == "clash"
    assert second["problems"] == ['first-package has a plugin "twin" too.']
    assert 'write "rival:a"' in rival["problems"][0]
    assert (sound["status"], sound["problems"]) == ("ok", [])
    assert "absent_library" in rg("list-plugins").stdout


def test_check_finds_what_an_intervention_needs_of_the_analysis(spec):
    changes = ["--set", "interventions=[trace-log]", "--set", "analysis.spectra=[update-esd]"]
    assert 'Add "weight-esd" to analysis.spectra' in refusal("check", spec, *changes)


class Halved(rgcore.Spectrum):
    """Two values, whatever the weights."""

    def compute(self, pair):
        return [1.0, 0.5]


PLAIN_FRONT = """
import rgcore

@rgcore.hookimpl
def rg_schedules():
    return {"steady": ".schedule:Steady"}
"""
PLAIN_SCHEDULE = '''
class Steady:
    """One over the horizon."""

    def __init__(self, steps, steps_per_epoch):
        self.steps = steps

    def __call__(self, update, peak, floor):
        return 1 / self.steps
'''


def test_a_component_with_no_options_can_be_named_and_is_imported_late(tmp_path, monkeypatch):
    (tmp_path / "plain_plugin").mkdir()
    (tmp_path / "plain_plugin/__init__.py").write_text(PLAIN_FRONT)
    (tmp_path / "plain_plugin/schedule.py").write_text(PLAIN_SCHEDULE)
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry()
    registry.add("plain", lambda: importlib.import_module("plain_plugin"))
    monkeypatch.setattr(Registry, "discover", lambda: registry)
    (listed,) = rg_json("list-plugins")[0]["components"]
    assert (listed["doc"], listed["options"]) == ("One over the horizon.", [])
    chosen = rgcore.choose("schedule", "steady")
    assert "plain_plugin.schedule" not in sys.modules
    assert pickle.loads(pickle.dumps(chosen)) == chosen
    assert chosen.build(8, 1.0)(0, 1.0, 0.0) == 1 / 8
    with pytest.raises(rgcore.InputError, match="lr is not an option"):
        rgcore.choose("schedule", {"use": "steady", "lr": 1})


def test_a_component_with_no_options_can_be_offered_as_its_class():
    registry = Registry()
    hook = rgcore.hookimpl(lambda: {"halved": Halved})
    registry.add("plain", lambda: SimpleNamespace(rg_spectra=hook))
    assert isinstance(rgcore.choose("spectrum", "halved", registry).build(), Halved)
