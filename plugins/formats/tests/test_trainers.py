"""The folders that Trainer and Lightning really leave."""

import argparse
from pathlib import Path

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def matrices(module):
    return {name: x.detach().cpu().clone() for name, x in module.named_parameters() if x.ndim == 2}


def test_trainers_folder(rows_equal):
    transformers, saved = pytest.importorskip("transformers"), {}

    class Remember(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            saved[state.global_step] = matrices(model)

    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    data = [{"input_ids": x, "labels": x} for x in torch.randint(40, (16, 8))]
    cadence = {"save_steps": 4, "logging_steps": 2, "eval_steps": 4, "eval_strategy": "steps"}
    arguments = transformers.TrainingArguments(
        "out", max_steps=12, learning_rate=0.01, report_to=[], use_cpu=True, **cadence
    )
    model = transformers.LlamaForCausalLM(config)
    trainer = transformers.Trainer(model, arguments, None, data, data, callbacks=[Remember()])
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    assert list(saved) == [4, 8, 12]
    metrics = rows_equal("out", saved).metrics.set_index("step")
    columns = {"loss": "train_loss", "eval_loss": "val_loss", "learning_rate": "lr_model"}
    for name, column in (columns | {"grad_norm": "grad_norm"}).items():
        logged = {row["step"]: row[name] for row in trainer.state.log_history if name in row}
        assert logged and metrics[column].dropna().to_dict() == pytest.approx(logged)
    rows_equal("out/checkpoint-8", {8: saved[8]})

    model.save_pretrained("twice", max_shard_size="2KB")
    nn.init.normal_(model.lm_head.weight)
    model.save_pretrained("twice")
    rows_equal("twice", {0: matrices(type(model).from_pretrained("twice"))})


def test_lightnings_folder(rows_equal):
    lightning, saved = pytest.importorskip("lightning"), {}

    class Net(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 20))

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

        def on_save_checkpoint(self, checkpoint):
            saved[self.global_step] = matrices(self)

    keep = lightning.pytorch.callbacks.ModelCheckpoint(
        filename="{loss:.4f}", save_top_k=-1, save_last=True
    )
    logger = lightning.pytorch.loggers.CSVLogger(".")
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[keep], logger=logger)
    data = torch.utils.data.DataLoader(torch.randn(32, 20), batch_size=8)
    trainer.fit(Net(argparse.Namespace(data=Path("data"))), data)
    assert list(saved) == [4, 8, 12]
    rows_equal("lightning_logs/version_0", saved)
    rows_equal(sorted(Path(keep.dirpath).glob("loss*")), saved)
    rows_equal(keep.last_model_path, {12: saved[12]})
