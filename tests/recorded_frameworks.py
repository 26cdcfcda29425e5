"""Real Trainer and Lightning jobs. As a script: JOB OUT STEP, which is killed after that step."""

import os
import signal
import sys
from pathlib import Path

import torch
from recorded_jobs import CHEAP, network

import rgcore

OPTIONS = CHEAP | {"every": 5, "spectra": ["weight-esd", "update-esd", "gradient-esd"]}


def trainer_job(out, after_step=lambda step: None, **options):
    """Eleven steps of two batches each, with a checkpoint every four."""
    import transformers

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            after_step(state.global_step)

    transformers.set_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 40}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    texts = [{"input_ids": x, "labels": x} for x in torch.randint(40, (24, 16))]
    arguments = transformers.TrainingArguments(
        f"{out}-job",
        max_steps=11,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=4,
        eval_steps=4,
        eval_strategy="steps",
        learning_rate=1e-2,
        load_best_model_at_end=True,
        greater_is_better=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    callbacks = [rgcore.TrainerCallback(out, **OPTIONS | options), Watcher()]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=texts, eval_dataset=texts[:2], callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=any(Path(f"{out}-job").glob("checkpoint-*")))
    return trainer


def lightning_job(out, after_step=lambda step: None, **options):
    """Three epochs of four steps, the last of which has one batch in place of two."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses = network(), []

        def training_step(self, batch, index):
            after_step(self.global_step)
            self.losses.append((loss := self.network(batch).square().mean()).item())
            self.log("index", float(index))
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", self.network(batch).square().mean())

        def on_train_epoch_end(self):
            self.log("epochs", self.current_epoch + 1.0)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    module, last = Module(), Path(f"{out}-job/last.ckpt")
    batches = torch.utils.data.DataLoader(torch.randn(7 * 32, 20), 32)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(last.parent, save_last=True)
    trainer = lightning.Trainer(
        callbacks=[rgcore.LightningCallback(out, **OPTIONS | options), saving],
        max_epochs=3,
        accumulate_grad_batches=2,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, batches, batches, ckpt_path=last if last.exists() else None)
    return module


if __name__ == "__main__":
    job, folder, fatal = sys.argv[1:]
    globals()[job](folder, lambda step: step == int(fatal) and os.kill(os.getpid(), signal.SIGKILL))
