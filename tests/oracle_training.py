"""What a run's metrics.csv, retraction.csv and events.csv should hold, by a plain PyTorch loop."""

import itertools
import math
from pathlib import Path

import numpy as np
import sacrebleu
import torch
from torch.nn import functional as F

END_OF_TEXT = 256


class Perceptron:
    """mlp3 on the digits of `support.write_digits`; a layer may be stored as factors."""

    def __init__(self, spec, weights):
        self.weights, self.seed, self.size = weights, spec["seed"], spec["train"]["batch_size"]
        folder = Path(spec["data"]["path"])
        self.train, test = (self._read(folder, prefix) for prefix in ("train", "t10k"))
        order = torch.randperm(480, generator=torch.Generator().manual_seed(20_260_807))
        self.pool = order[40:]
        self.probes = {"train": self._take(order[40:80]), "val": self._take(order[:40])}
        self.probes["test"] = test
        self.steps_per_epoch = math.ceil(len(self.pool) / self.size)

    @staticmethod
    def _read(folder, prefix):
        images = np.fromfile(folder / f"{prefix}-images-idx3-ubyte", np.uint8, offset=16)
        labels = np.fromfile(folder / f"{prefix}-labels-idx1-ubyte", np.uint8, offset=8)
        pixels = (images.reshape(len(labels), -1) / 255 - 0.1307) / 0.3081
        return torch.tensor(pixels), torch.tensor(labels).long()

    def _take(self, members):
        return self.train[0][members], self.train[1][members]

    def batches(self):
        for epoch in itertools.count():
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.pool))
            yield from map(self._take, self.pool[order].split(self.size))

    def logits(self, x):
        for layer in ("fc1", "fc2", "fc3"):
            x = x @ dense(self.weights, f"{layer}.weight").T + self.weights[f"{layer}.bias"]
            x = x if layer == "fc3" else x.relu()
        return x

    def scores(self, split):
        inputs, targets = self.probes[split]
        logits = self.logits(inputs)
        accuracy = (logits.argmax(1) == targets).double().mean()
        return {"loss": F.cross_entropy(logits, targets).item(), "accuracy": accuracy.item()}


class Gpt:
    """The tied GPT on the bytes of three files, one for each split."""

    def __init__(self, spec, weights):
        self.weights, self.seed, self.size = weights, spec["seed"], spec["train"]["batch_size"]
        self.model, self.data = spec["model"], spec["data"]
        files = zip(
            ("train", "val", "test"), sorted(Path(self.data["path"]).iterdir()), strict=True
        )
        self.tokens = {
            split: torch.tensor(list(file.read_bytes()[: self.data[f"{split}_tokens"]]))
            for split, file in files
        }
        self.steps_per_epoch = self.data["train_tokens"] / (self.size * self.data["context"])

    def _windows(self, split, seed, count, length):
        tokens = self.tokens[split]
        starts = np.random.default_rng(seed).integers(len(tokens) - length + 1, size=count)
        return torch.stack([tokens[start : start + length] for start in starts])

    def batches(self):
        for index in itertools.count():
            text = self._windows("train", [self.seed, index], self.size, self.data["context"] + 1)
            yield text[:, :-1], text[:, 1:].flatten()

    def logits(self, tokens):
        def norm(x, name):
            return F.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"])

        def linear(x, name):
            return x @ self.weights[f"{name}.weight"].T

        length = tokens.shape[1]
        x = self.weights["embedding.weight"][tokens] + self.weights["positions.weight"][:length]
        future = torch.full((length, length), -math.inf).triu(1)
        for block in (f"blocks.{index}" for index in range(self.model["blocks"])):
            normed, heads = norm(x, f"{block}.attn_norm"), (self.model["heads"], -1)
            q, k, v = (
                linear(normed, f"{block}.attn.{part}").unflatten(2, heads).transpose(1, 2)
                for part in "qkv"
            )
            mixed = (q @ k.mT / math.sqrt(q.shape[-1]) + future).softmax(-1) @ v
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{block}.attn.out")
            hidden = linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up")
            x = x + linear(F.gelu(hidden, approximate="tanh"), f"{block}.mlp.down")
        return linear(norm(x, "norm"), "embedding").flatten(0, 1)

    def scores(self, split):
        seed = {"train": 21_001, "val": 22_001, "test": 23_001}[split]
        text = self._windows(
            split, [seed], 4 * self.data["probe_batches"], self.data["context"] + 1
        )
        logits, targets = self.logits(text[:, :-1]), text[:, 1:].flatten()
        loss = F.cross_entropy(logits, targets).item()
        accuracy = (logits.argmax(1) == targets).double().mean().item()
        scores = {"loss": loss, "accuracy": accuracy}
        scores["perplexity"] = lambda cell: math.isclose(math.log(float(cell)), loss, rel_tol=1e-4)
        return scores | ({"bleu": self._bleu()} if split == "test" else {})

    def _bleu(self):
        length = self.data["context"]
        true = self._windows("test", [24_001], self.data["bleu_prompts"], length)
        made = true[:, : (prompt := 2 * length // 3)]
        while made.shape[1] < length:
            following = self.logits(made).view(*made.shape, -1)[:, -1:].argmax(2)
            made = torch.cat([made, following], dim=1)
        ours, theirs = (
            [bytes(row[row != END_OF_TEXT].tolist()).decode(errors="replace") for row in text]
            for text in (made[:, prompt:], true[:, prompt:])
        )
        return sacrebleu.corpus_bleu(ours, [theirs], tokenize="13a", use_effective_order=True).score


def dense(weights, name):
    if name in weights:
        return weights[name]
    u, s, v = (weights[name.replace("weight", part)] for part in "UsV")
    return v * s @ u.T


def rate(spec, step):
    """Of the update that produces this step, under warmup-cosine."""
    peak, floor = spec["optimizer"]["lr"], spec["optimizer"]["min_lr"]
    warmup, steps = spec["schedule"]["warmup_steps"], spec["train"]["steps"]
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup - 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2


class Replay:
    """Trains again with torch's SGD. Each step must end at the run's captured weights.

    It goes on from those, so that rounding does not build up. Vectors are not captured.
    """

    def __init__(self, run, spec):
        self.spec, self.tables = spec, {"metrics": []}
        final = run.weights()
        captured = [name for name in final if final[name].ndim == 2 or name.endswith(".s")]
        self.stored = {
            step: {name: run.matrix(name, step).double() for name in captured}
            for step in range(spec["train"]["steps"] + 1)
        }
        vectors = {n: torch.full(x.shape, float("norm" in n)).double() for n, x in final.items()}
        self.weights = {
            n: x.clone().requires_grad_() for n, x in (vectors | self.stored[0]).items()
        }
        self.model = {"mlp3": Perceptron, "gpt": Gpt}[spec["model"]["use"]](spec, self.weights)
        self.sct = next(iter(spec.get("interventions", [])), None)
        self.gradients, self._steps = {}, []
        self._train()
        for name, weight in final.items():
            torch.testing.assert_close(weight, self.weights[name].float(), rtol=1e-4, atol=1e-5)

    def _train(self):
        train, options, weights = self.spec["train"], self.spec["optimizer"], self.weights
        groups = [
            {"params": [x], "weight_decay": options["weight_decay"] * (x.ndim == 2)}
            for x in weights.values()
        ]
        sgd = torch.optim.SGD(groups, momentum=0.9, nesterov=True)
        self._evaluate(0)
        for step, (x, y) in zip(range(1, train["steps"] + 1), self.model.batches(), strict=False):
            sgd.zero_grad()
            loss = F.cross_entropy(self.model.logits(x), y)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(weights.values(), train["clip_norm"])
            self.gradients[step] = {name: weight.grad.clone() for name, weight in weights.items()}
            for group in sgd.param_groups:
                group["lr"] = rate(self.spec, step)
            sgd.step()
            before, after = self.stored[step - 1], self.stored[step]
            with torch.no_grad():
                if self.sct:
                    self._retract(step)
                for name in after:
                    assert (weights[name] - after[name]).abs().max() < 1e-5, (name, step)
                    weights[name].copy_(after[name])
            matrices = [name for name in after if after[name].ndim == 2]
            ratio = max((after[n] - before[n]).norm() / before[n].norm() for n in matrices)
            self._steps.append((loss.item(), norm.item(), ratio.item()))
            if step % train["eval_every"] == 0 or step == train["steps"]:
                self._evaluate(step)

    @torch.no_grad()
    def _evaluate(self, step):
        rows = self.tables["metrics"]
        row = {"step": step, "epoch": step / self.model.steps_per_epoch}
        for split in ("train", "val", "test"):
            row |= {f"{split}_{name}": x for name, x in self.model.scores(split).items()}
        if step:
            (losses, norms, ratios), since = np.array(self._steps).T, rows[-1]["step"]
            row |= {
                "lr_sgd": rate(self.spec, step),
                "batch_loss": losses[since:].mean(),
                "grad_norm": norms[since:].mean(),
                "update_ratio": ratios[since:].max(),
                "clip_fraction": (norms > self.spec["train"]["clip_norm"]).mean(),
                "max_update_ratio": ratios.max(),
            }
        if self.sct:
            errors = [check["error_before"] for check in self.tables.get("retraction", [])]
            row["max_factor_error"] = max(errors, default=0)
        rows.append(row)

    def _retract(self, step):
        def error(factor):
            rank = factor.shape[1]
            return ((factor.T @ factor - torch.eye(rank)).norm() / rank).item()

        due, errors = step % self.sct["every"] == 0, {}
        for name in (f"{layer}.{side}" for layer in self.sct["layers"] for side in "UV"):
            factor = self.weights[name]
            row = {"step": step, "factor": name, "retracted": due, "error_before": error(factor)}
            row["spread"] = torch.linalg.cond(factor).item()
            row["update_norm"] = (factor - self.stored[step - 1][name]).norm().item()
            if due:
                q, r = torch.linalg.qr(factor)
                factor.copy_(q * r.diagonal().sign())
            errors[name] = error(self.stored[step][name])
            row["error_after"] = errors[name]
            row["seconds"] = (lambda cell: 0 < float(cell) < 60) if due else 0
            if step == 1 or step % self.sct["check_every"] == 0:
                self.tables.setdefault("retraction", []).append(row)
        worst = max(errors, key=errors.get)
        if errors[worst] > self.sct["latch"] and "events" not in self.tables:
            figure = f"{worst} has an orthogonality error of {errors[worst]:.4g},"
            event = {"step": step, "event": "latch", "message": lambda cell: figure in cell}
            self.tables["events"] = [event]
