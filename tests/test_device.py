"""Choosing and configuring a device, with stand-ins for the hardware."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import rgcore
from rgcore.kernels.devices import choose_device
from rgcore.spec.sections import Train
from rgcore.training.device import configured


def test_mps_is_only_a_choice_and_needs_a_sound_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for version in ("2.11.0", "2.12.1", "2.13.0+cpu"):
        monkeypatch.setattr(torch, "__version__", version)
        with pytest.raises(rgcore.InputError, match="wrong matrix products"):
            choose_device("mps")
    for version in ("2.14.0", "3.0.0a0+git1"):
        monkeypatch.setattr(torch, "__version__", version)
        assert (choose_device("auto").type, choose_device("mps").type) == ("cpu", "mps")


def test_a_gpu_that_is_counted_but_unusable_is_not_taken(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(rgcore.InputError, match="driver"):
        choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto").type == "cuda"
    with pytest.raises(rgcore.InputError, match=r"no such device\.$"):
        choose_device("cuda:1")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("mode", "variable"), [("default", None), ("warn", "1"), ("error", "0")])
def test_every_setting_is_put_back(monkeypatch, request, deterministic, mode, variable):
    def settings():
        return (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
            os.environ.get("TORCHINDUCTOR_DETERMINISTIC"),
            torch.get_num_threads(),
        )

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.delenv("TORCHINDUCTOR_DETERMINISTIC", raising=False)
    if variable:
        monkeypatch.setenv("TORCHINDUCTOR_DETERMINISTIC", variable)
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode("default"))
    torch.set_deterministic_debug_mode(mode)
    before, train = settings(), Train(threads=3, deterministic=deterministic)
    with pytest.raises(KeyboardInterrupt), configured(train, torch.device("cuda")):
        assert settings() == (deterministic, False, False, str(int(deterministic)), 3)
        raise KeyboardInterrupt
    assert settings() == before


@pytest.mark.slow
def test_a_compiler_loaded_during_a_run_is_deterministic_until_it_ends():
    program = """
        import contextlib, sys, torch
        from rgcore.spec.sections import Train
        from rgcore.training.device import configured
        torch.cuda.device = contextlib.nullcontext
        with configured(Train(), torch.device("cuda")):
            assert "torch._inductor" not in sys.modules
            from torch._inductor import config
            assert config.deterministic and torch.are_deterministic_algorithms_enabled()
        assert not config.deterministic and not torch.are_deterministic_algorithms_enabled()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)
