"""Sick and healthy training jobs, and the plain loop that trains them.

Nothing here depends on rg's rules. A job is *sick* if a fault was put into it, or if its settings
are bad. Bad settings must show in the outcome: the last validation loss is not finite, or is a
fifth above that of the same job with good settings, or a fifth above its own best. A *healthy*
job has good settings, and its validation loss must end below where it began.

The jobs are listed in pairs of one kind. A seeded coin gives one of each pair to the *design*
half, on which the rules were fixed, and the other to the *held-out* half.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import health_faults as faults
import health_tasks as tasks
import torch
from torch import nn

VALIDATION_BATCHES = 8
EVALUATIONS = 10


@attrs.frozen
class Job:
    """A task, how it is trained, and what is wrong with it."""

    task: Callable[[], tasks.Task]
    optimizer: str
    lr: float
    steps: int = 300
    warmup: int = 20
    schedule: str = "cosine"  # down to zero; or "constant", or "restarts"
    clip: float | None = 1.0
    batch: int | None = None  # if not the task's own
    accumulate: int = 1
    examples: int | None = None  # if it trains on only so many
    precision: str = "float32"  # or "autocast"
    frozen: str = ""  # a module that is frozen on purpose, until halfway
    fault: Callable[[faults.Scene], None] | None = None
    where: str = ""  # the module that the fault is in, which an alert must name
    onset: int = 1
    good: "Job | None" = None  # if its settings are bad, the same job with good ones

    @property
    def is_sick(self) -> bool:
        return self.fault is not None or self.good is not None

    @property
    def name(self) -> str:
        """The task and the optimizer, then the fault or the settings that set it apart."""
        words = [self.task.__name__, self.optimizer, f"lr={self.lr:g}"]
        for field in attrs.fields(Job):
            value = getattr(self, field.name)
            is_setting = field.name not in ("task", "optimizer", "lr", "fault", "where", "good")
            if is_setting and value != field.default:
                words.append(f"{field.name}={value}")
        if self.fault:
            words.append(self.fault.__name__)
        return " ".join(words)

    def but(self, **settings: Any) -> "Job":
        return attrs.evolve(self, **settings)

    def given(self, fault: Callable, where: str = "", onset: int = 1) -> "Job":
        return self.but(fault=fault, where=where, onset=onset)

    def badly(self, **settings: Any) -> "Job":
        return self.but(good=self, **settings)


LLAMA = Job(tasks.llama, "adamw", 3e-3)
LLAMA_MUON = Job(tasks.llama, "muon", 0.02)
GPT2 = Job(tasks.gpt2, "adamw", 3e-3)
GPT2_MUON = Job(tasks.gpt2, "muon", 0.02)
OPT = Job(tasks.opt, "adamw", 3e-3)
MIXTRAL = Job(tasks.mixtral, "adamw", 3e-3, steps=200)
QWEN_MOE = Job(tasks.qwen_moe, "muon", 0.02, steps=200)
VIT = Job(tasks.vit, "adamw", 1e-3)
VIT_SGD = Job(tasks.vit, "sgd", 0.03)
RESNET = Job(tasks.resnet, "sgd", 0.05, clip=None)
MLP = Job(tasks.mlp, "adamw", 1e-3, steps=600, clip=None)
MLP_MUON = Job(tasks.mlp, "muon", 0.02, clip=None)
MLP_SGD = Job(tasks.mlp, "sgd", 0.05, steps=600, clip=None)
CNN = Job(tasks.cnn, "adamw", 2e-3, steps=400, clip=None)
CNN_SGD = Job(tasks.cnn, "sgd", 0.05, steps=400, clip=None)
MINILM = Job(tasks.minilm, "adamw", 1e-4, steps=100, warmup=10)
DINOV2 = Job(tasks.dinov2, "adamw", 1e-4, steps=100, warmup=10)
SMOLLM2 = Job(tasks.smollm2, "adamw", 3e-4, steps=80, warmup=10)
DISTILGPT2_LORA = Job(tasks.distilgpt2_lora, "adamw", 1e-3, steps=80, warmup=10)
SMOLLM2_LORA = Job(tasks.smollm2_lora, "adamw", 1e-3, steps=80, warmup=10)
MINILM_LORA = Job(tasks.minilm_lora, "adamw", 2e-3, steps=100, warmup=10)
DINOV2_LORA = Job(tasks.dinov2_lora, "adamw", 1e-3, steps=100, warmup=10)

HEALTHY = [
    (LLAMA, GPT2),
    (LLAMA_MUON, GPT2_MUON),
    (MIXTRAL, QWEN_MOE),
    (OPT, OPT.but(optimizer="sgd", lr=0.1)),
    (VIT, VIT_SGD),
    (RESNET, RESNET.but(optimizer="adamw", lr=3e-3)),
    (MLP, CNN),
    (MLP_SGD, CNN_SGD),
    (MLP_MUON, VIT.but(optimizer="muon", lr=0.01)),
    (MINILM, DINOV2),
    (DISTILGPT2_LORA, SMOLLM2_LORA),
    (MINILM_LORA, SMOLLM2),
    # These are healthy, and have something that a careless rule would take for a fault.
    (CNN.but(batch=4, steps=1500), MLP.but(batch=4, steps=1500)),
    (MLP.but(schedule="restarts", steps=1500), CNN_SGD.but(schedule="restarts", steps=1000)),
    (LLAMA.but(frozen="model.layers.0"), GPT2.but(frozen="transformer.h.1")),
    (GPT2.but(precision="autocast"), LLAMA.but(accumulate=2, batch=4, schedule="constant")),
]

ADAPTER = "base_model.model.bert.encoder.layer.1.attention.self.value"
SICK = [
    (
        LLAMA.given(faults.nan_weight, "model.layers.2.mlp.up_proj", 153),
        VIT_SGD.given(faults.overflow, "vit.layers.1.mlp.fc1", 127),
    ),
    (
        GPT2_MUON.given(faults.left_out, "transformer.h.2.mlp.c_fc"),
        MIXTRAL.given(faults.left_out, "model.layers.1.mlp.experts"),
    ),
    (
        LLAMA.given(faults.detached, "model.layers.1.self_attn.v_proj", 104),
        DINOV2.given(faults.detached, "dinov2.encoder.layer.1.mlp.fc1"),
    ),
    (
        MINILM_LORA.given(faults.zeroed, ADAPTER),
        SMOLLM2_LORA.given(faults.left_out, "base_model.model.model.layers.2.mlp.down_proj"),
    ),
    (
        OPT.given(faults.killed_units, "model.decoder.layers.2.fc1", 145),
        CNN_SGD.given(faults.killed_units, "2", 212),
    ),
    (
        QWEN_MOE.given(faults.growth, "model.layers.2.self_attn.o_proj", 75),
        VIT.given(faults.growth, "vit.layers.2.mlp.fc2", 133),
    ),
    (
        LLAMA.given(faults.own_rate, "model.layers.1.mlp.down_proj"),
        MINILM.given(faults.own_rate, "bert.encoder.layer.1.intermediate.dense"),
    ),
    (
        LLAMA_MUON.given(faults.rank_collapse, "model.layers.2.mlp.gate_proj", 118),
        MLP_SGD.given(faults.rank_collapse, "5", 256),
    ),
    (
        GPT2.given(faults.sharp_attention, "transformer.h.1.attn", 122),
        MIXTRAL.given(faults.sharp_attention, "model.layers.2.self_attn", 64),
    ),
    (GPT2.given(faults.bad_data, onset=171), RESNET.given(faults.bad_data, onset=186)),
    (LLAMA_MUON.given(faults.rate_jump, onset=141), CNN.given(faults.rate_jump, onset=163)),
    # These go wrong by themselves.
    (LLAMA.badly(lr=0.1, warmup=0), GPT2.badly(lr=0.1, warmup=0)),
    (VIT.badly(lr=0.05, warmup=0), MIXTRAL.badly(lr=0.2, warmup=100)),
    (MLP_SGD.badly(lr=1.0), CNN_SGD.badly(lr=1.0)),
    (MLP.badly(lr=0.1, warmup=0), CNN.badly(lr=0.1, warmup=0)),
    (GPT2_MUON.badly(lr=1.0), LLAMA_MUON.badly(lr=1.0, warmup=0)),
    (DINOV2.badly(lr=0.01, warmup=0), MINILM.badly(lr=0.01, warmup=0)),
    (DINOV2_LORA.badly(lr=0.1, warmup=0), MINILM_LORA.badly(lr=0.1, warmup=0)),
    (LLAMA.badly(examples=64), GPT2_MUON.badly(examples=64)),
]


def halves() -> dict[str, list[Job]]:
    """The jobs of the design half and of the held-out half."""
    coin = random.Random(0)
    tossed = [coin.sample(pair, 2) for pair in HEALTHY + SICK]
    return {"design": [pair[0] for pair in tossed], "held-out": [pair[1] for pair in tossed]}


class Training:
    """One job's model and optimizers. Iterating over it trains, and gives each step's figures."""

    def __init__(self, job: Job, seed: int) -> None:
        torch.manual_seed(seed)
        self.job = job
        self.task = job.task()
        self.model = self.task.model.train()
        self.optimizers = _optimizers(job, self.model)
        self._held_out = VALIDATION_BATCHES * self.task.batch
        if job.frozen:
            self.model.get_submodule(job.frozen).requires_grad_(False)

    def __iter__(self) -> Iterator[dict[str, float]]:
        job = self.job
        for step in range(1, job.steps + 1):
            if job.fault and step >= job.onset:
                with torch.no_grad():
                    job.fault(
                        faults.Scene(self.model, self.optimizers, job.where, step - job.onset)
                    )
            if job.frozen and step == job.steps // 2:
                self.model.requires_grad_(True)

            figures = self._step(step)
            if step % (job.steps // EVALUATIONS) == 0:
                figures["val_loss"] = self.validation_loss()
            yield figures

    def _step(self, step: int) -> dict[str, float]:
        job = self.job
        task = self.task
        self.model.zero_grad()
        end = self._held_out + job.examples if job.examples else len(task.inputs)
        total = 0.0
        for _ in range(job.accumulate):
            chosen = torch.randint(self._held_out, end, (job.batch or task.batch,))
            with torch.autocast("cpu", enabled=job.precision == "autocast"):
                loss = task.loss(self.model, task.inputs[chosen], task.targets[chosen])
            (loss / job.accumulate).backward()
            total += loss.item() / job.accumulate

        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if job.clip:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), job.clip, norm, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * _share_of_peak(job, step)
            optimizer.step()
        return {"loss": total, "grad_norm": norm.item()}

    @torch.no_grad()
    def validation_loss(self) -> float:
        task = self.task
        self.model.eval()
        loss = task.loss(self.model, task.inputs[: self._held_out], task.targets[: self._held_out])
        self.model.train()
        return loss.item()


def _optimizers(job: Job, model: nn.Module) -> list[torch.optim.Optimizer]:
    trained = [each for each in model.parameters() if each.requires_grad]
    if job.optimizer == "sgd":
        return [torch.optim.SGD([{"params": trained, "peak": job.lr}], momentum=0.9)]
    if job.optimizer == "adamw":
        return [torch.optim.AdamW([{"params": trained, "peak": job.lr}], fused=True)]

    # Muon takes the hidden matrices, and AdamW the tables, the head and all that is not 2-D.
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    head = [each for each in model.modules() if isinstance(each, nn.Linear)][-1].weight
    hidden = [each for each in trained if each.ndim == 2 and each not in {*tables, head}]
    rest = [each for each in trained if each not in set(hidden)]
    return [
        torch.optim.Muon([{"params": hidden, "peak": job.lr}], weight_decay=0.0),
        torch.optim.AdamW([{"params": rest, "peak": 3e-3}], fused=True),
    ]


def _share_of_peak(job: Job, step: int) -> float:
    if step <= job.warmup:
        return step / job.warmup
    if job.schedule == "constant":
        return 1.0
    progress = (step - job.warmup) / (job.steps - job.warmup)
    if job.schedule == "restarts":
        progress = 3 * progress % 1
    return (1 + math.cos(math.pi * progress)) / 2
