"""Jobs of Trainer and Lightning, killed and restarted from their own checkpoints."""

import errno
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from recorded_frameworks import OPTIONS, lightning_job, trainer_job
from recorded_jobs import assert_same, batch, network, steps_of
from safetensors.torch import load_file
from support import ROOT

import rgcore

pytestmark = pytest.mark.slow


def killed_and_restarted(job):
    """It dies after step 7, and goes on from step 4, which the sample of step 5 needs."""
    script = ROOT / "tests/recorded_frameworks.py"
    killed = subprocess.run([sys.executable, script, job.__name__, "run", "7"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    run = rgcore.open_run("run")
    assert steps_of(run, "update-esd") == [5] and run.status == "crashed"
    job("run", overwrite=True)  # which a restart does not take to mean its own folder
    whole = job("whole")
    assert_same("run", "whole")
    assert set(run.fits.query("step > 0").status) <= {"ok", "few-values"}
    return run, whole


def test_a_trainer_job():
    run, trainer = killed_and_restarted(trainer_job)
    assert steps_of(run, "update-esd") == steps_of(run, "gradient-esd") == [5, 10, 11]
    history, metrics = trainer.state.log_history, run.metrics.set_index("step")
    assert metrics.train_loss.to_dict() == {x["step"]: x["loss"] for x in history if "loss" in x}
    evaluated = {x["step"]: x["eval_loss"] for x in history if "eval_loss" in x}
    assert metrics.val_loss.dropna().to_dict() == evaluated and len(run.metrics) == 11
    name = "transformer.h.0.mlp.c_fc.weight"  # the Trainer has gone back to an earlier, best step
    assert not trainer.model.get_parameter(name).equal(run.weights()[name])
    assert run.matrix(name, 11).equal(run.weights()[name].T)


def test_a_lightning_job():
    run, module = killed_and_restarted(lightning_job)
    assert steps_of(run, "update-esd") == steps_of(run, "gradient-esd") == [5, 10, 12]
    by_epoch, metrics = np.reshape(module.losses, (3, 7)), run.metrics.set_index("step")
    means = [epoch[first : first + 2].mean() for epoch in by_epoch for first in (0, 2, 4, 6)]
    np.testing.assert_allclose(metrics.loss, means, rtol=1e-6)
    assert list(metrics.index) == list(range(1, 13)) and list(metrics["index"]) == [1, 3, 5, 6] * 3
    assert list(metrics.val_loss.dropna().index) == [4, 8, 12]
    assert metrics.epochs.dropna().to_dict() == {4: 1, 8: 2, 12: 3}


@pytest.mark.parametrize("job", [trainer_job, lightning_job])
def test_a_job_that_raised_can_start_again_in_its_process(job):
    with pytest.raises(ZeroDivisionError):
        job("run", lambda step: 1 / (step - 2), spectra="weight-esd")
    job("run", spectra="weight-esd")
    run = rgcore.open_run("run")
    assert run.status == "complete" and run.metrics.step.is_unique and run.metrics.step[0] == 1


def prune(layer):
    with torch.no_grad():
        layer.weight[layer.weight.abs() < layer.weight.abs().median()] = 0


def small_trainer(callbacks, scale=1.0):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            return {"loss": scale * self.network(x).square().mean()}

    arguments = transformers.TrainingArguments(
        "job", max_steps=5, save_steps=5, logging_steps=1, use_cpu=True, report_to=[]
    )
    examples = [{"x": x} for x in batch(0)]
    return transformers.Trainer(Model(), arguments, train_dataset=examples, callbacks=callbacks)


def test_a_trainers_sample_is_its_checkpoint_whatever_the_order_of_callbacks():
    import transformers

    gradients = []

    class Prune(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            gradients.append(model.network[0].weight.grad.clone())

        def on_step_end(self, args, state, control, model, **_):
            prune(model.network[0])

        def on_step_begin(self, args, state, control, model, **_):
            assert all(parameter.grad is None for parameter in model.parameters())

    trainer = small_trainer([rgcore.TrainerCallback("run", **OPTIONS)])
    trainer.add_callback(Prune())
    trainer.train()
    run = rgcore.open_run("run")
    saved = load_file("job/checkpoint-5/model.safetensors")["network.0.weight"]
    assert (saved == 0).sum() > 200
    assert run.matrix("network.0.weight", 5).equal(saved)
    expected = torch.linalg.svdvals(gradients[-1].double())[0] ** 2
    assert run.spectrum("network.0.weight", "gradient-esd", 5)[-1] == pytest.approx(expected)


def test_a_trainers_loss_that_is_not_a_number_is_not_recorded_as_zero():
    trainer = small_trainer([rgcore.TrainerCallback("run", **OPTIONS)], scale=float("nan"))
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == 0
    losses = rgcore.open_run("run").metrics.train_loss
    assert len(losses) == 5 and np.isnan(losses.to_numpy(float, na_value=np.nan)).all()


@pytest.mark.parametrize(("logging_steps", "accumulated"), [(1, 1), (5, 1), (5, 2), (500, 1)])
def test_a_nan_loss_with_finite_gradients_is_recorded_and_alerted(logging_steps, accumulated):
    trainer = small_trainer([rgcore.TrainerCallback("run", **OPTIONS)])
    trainer.args.logging_steps = logging_steps
    trainer.args.gradient_accumulation_steps = accumulated
    losses = np.zeros(6)

    def spoil_step_3(model, inputs, outputs):
        step = trainer.state.global_step + 1
        loss = outputs["loss"] + (np.nan if step == 3 else 0)
        losses[step] += loss.item() / trainer.current_gradient_accumulation_steps
        return {"loss": loss}

    trainer.model.register_forward_hook(spoil_step_3)
    trainer.train()
    run = rgcore.open_run("run")
    recorded = {row["step"]: row["train_loss"] for row in run.rows("metrics")}
    expected = {3: np.nan, 4: losses[4]}
    if logging_steps == 5:
        expected[5] = losses[[1, 2, 4, 5]].mean()
    if logging_steps == 1:
        expected = {step: losses[step] for step in range(1, 6)}
    assert recorded == pytest.approx(expected, nan_ok=True)
    assert list(run.alerts.kind) == ["non-finite"] and run.status == "complete"
    assert "training_step" not in vars(trainer)


def test_the_best_model_is_not_recorded_even_if_it_is_loaded_before_the_closing_log():
    """As transformers 5.0 does."""
    trainer = small_trainer([rgcore.TrainerCallback("run", **OPTIONS)])
    trainer.args.load_best_model_at_end = True
    log = trainer.log

    def load_and_log(logs, *more):
        if "train_runtime" in logs:
            trainer.model.load_state_dict(network().state_dict(prefix="network."))
        log(logs, *more)

    trainer.log = load_and_log
    trainer.train()
    last = load_file("job/checkpoint-5/model.safetensors")
    assert not trainer.model.network[0].weight.equal(last["network.0.weight"])
    torch.testing.assert_close(rgcore.open_run("run").weights(), last, rtol=0, atol=0)


def two_optimizer_job(callbacks, checkpoint=None, **limits):
    """Epochs of six batches. The module keeps its first layer's weights after each."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.automatic_optimization = False
            self.history = []

        def configure_optimizers(self):
            matrices = [each for each in self.parameters() if each.ndim == 2]
            biases = [each for each in self.parameters() if each.ndim == 1]
            return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(biases)]

        def training_step(self, inputs, index):
            self.zero_grad()
            self.manual_backward(self.network(inputs).square().mean())
            for optimizer in self.optimizers():
                optimizer.step()

        def on_train_batch_end(self, outputs, inputs, index):
            prune(self.network[0])
            self.history.append(self.network[0].weight.detach().clone())

    module = Module()
    saving = lightning.pytorch.callbacks.ModelCheckpoint("job", "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        callbacks=[*callbacks, saving],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **limits,
    )
    trainer.fit(module, torch.utils.data.DataLoader(batch(0)[:60], 10), ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_steps": 24}])
def test_with_two_optimizers_a_step_is_a_batch_and_all_of_its_hooks(limits):
    module = two_optimizer_job([rgcore.LightningCallback("run", **OPTIONS)], **limits)
    run = rgcore.open_run("run")
    assert steps_of(run, "update-esd") == [5, 10, 12]
    assert list(run.metrics.global_step) == list(range(2, 25, 2))
    for step in (5, 10, 12):
        before, after = module.history[step - 2 : step]
        assert run.matrix("network.0.weight", step).equal(after)
        squared_norm = run.spectrum("network.0.weight", "update-esd", step).sum()
        assert squared_norm == pytest.approx((after - before).square().sum().item(), rel=1e-5)


def test_with_two_optimizers_a_restart_keeps_the_count():
    two_optimizer_job([rgcore.LightningCallback("whole", **OPTIONS)], max_epochs=2)
    two_optimizer_job([rgcore.LightningCallback("run", **OPTIONS)], max_steps=16)
    restarted = rgcore.LightningCallback("run", **OPTIONS)
    two_optimizer_job([restarted], "job/epoch=0-v1.ckpt", max_epochs=2)
    assert_same("run", "whole")


@pytest.mark.parametrize("framework", ["Trainer", "Lightning"])
def test_a_callback_says_why_its_recording_has_failed(framework):
    callback = getattr(rgcore, f"{framework}Callback")("run", **OPTIONS)
    assert callback.error is None
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("rgcore.base.journal.Journal.append", side_effect=full):
        if framework == "Trainer":
            small_trainer([callback]).train()
        else:
            two_optimizer_job([callback], max_epochs=1)
    assert "No space left on device" in callback.error
