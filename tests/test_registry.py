from types import SimpleNamespace

import pytest
from support import plugin, refusal, rg, rg_json, train_toy

import rgcore
from rgcore.builtin.spectra import UpdateEsd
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
