"""A causal language model as rg sees it: its matrices, loss and metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from rgcore import Batch, DataInfo, InputError, Model
from rgcore.kernels import head_loss, head_scores, replacing_attention

from .layers import adapt, describe
from .loading import explained
from .logits import deferring, product_of

IGNORED = -100  # the label of a token that is not to be predicted
# Tokens x the hidden matrices' outputs, in one pass. Each takes about 12 bytes of activations.
CPU_PASS, GPU_PASS = 2**25, 2**27
TRIAL_TOKENS = 8
LEAK = 1e-4  # of a token's effect on its own logits; rounding is far below it


class CausalModel(Model):
    """Takes (inputs, targets), or a dict as transformers does, with labels that are not shifted."""

    module: Any

    def __init__(self, module: Any, data: DataInfo) -> None:
        adapt(module)
        super().__init__(module, describe(module))
        parameters = dict(module.named_parameters())
        hidden = (name for name, info in self.matrices.items() if info.role == "hidden")
        self._outputs = max(1, sum(len(parameters[name]) for name in hidden))
        self._may_join = False
        self._has_loss_function = True
        if module.device.type != "meta":
            with explained(f"{type(module).__name__} cannot run with this model.config"):
                self._try_out(data)
        module.train()

    def batches_per_pass(self, batch: Batch) -> int:
        if isinstance(batch, Mapping) or not self._may_join:  # dicts differ in labelled tokens
            return 1
        budget = CPU_PASS if self.module.device.type == "cpu" else GPU_PASS
        return max(1, budget // (batch[0].numel() * self._outputs))

    def loss_terms(self, batch: Batch) -> int:
        """The tokens that are predicted."""
        if not isinstance(batch, Mapping):
            return int(batch[1].numel())
        return int((_targets(batch) != IGNORED).sum())

    def loss(self, batch: Batch) -> Tensor:
        """The model's own forward pass adds any further terms, such as a router's."""
        inputs, targets, kept = _unpack(batch)
        was_called = False

        def loss_function(logits: Tensor, *_: object, **__: object) -> Tensor:
            nonlocal was_called
            was_called = True
            return _mean_loss(logits, targets, kept)

        labels = {"labels": targets} if self._has_loss_function else {}
        self.module.loss_function = loss_function
        try:
            with replacing_attention():
                output = self._forward(inputs | labels)
        finally:
            del self.module._loss_function
        if was_called:
            return output.loss
        # A few older models compute a loss themselves, and some of those shift the labels.
        self._has_loss_function = False
        if getattr(output, "aux_loss", None) is not None:
            raise InputError(f"rg cannot add the auxiliary loss of {type(self.module).__name__}.")
        return _mean_loss(output.logits, targets, kept)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Means over tokens. The loss is the cross-entropy alone."""
        scores = []
        for batch in batches:
            inputs, targets, kept = _unpack(batch)
            scores.append(_scores(self._forward(inputs).logits, targets, kept))
        loss, accuracy = torch.cat(scores, dim=1).cpu().double().mean(1)
        return {"loss": float(loss), "perplexity": float(loss.exp()), "accuracy": float(accuracy)}

    def _forward(self, inputs: dict[str, Any]) -> Any:
        with deferring(self.module.get_output_embeddings()):
            return self.module(**inputs, use_cache=False, return_dict=True)

    @torch.no_grad()
    def _try_out(self, data: DataInfo) -> None:
        """Finds a config that cannot run, and a model that could read its targets."""
        tokens = (3 + torch.arange(min(TRIAL_TOKENS, data.input_size))).repeat(2, 1)
        tokens[1, -1] += 1
        tokens %= data.classes
        self.module.eval()
        output = self._forward({"input_ids": tokens})
        # Full logits take too much memory to be joined, and a router's loss is of one batch.
        is_deferred = product_of(output.logits) is not None
        self._may_join = is_deferred and getattr(output, "aux_loss", None) is None
        change = (output.logits[0] - output.logits[1]).abs().amax(1)
        if (change[:-1] > LEAK * change[-1]).any():
            raise InputError(
                f"With this config, {type(self.module).__name__} is not causal: a token changes "
                "the logits before it, so the model could read what it is to predict."
            )
        self.loss((tokens, tokens))


def _unpack(batch: Batch) -> tuple[dict[str, Any], Tensor, Tensor | slice]:
    """The module's arguments, each position's next token, and the flat positions that count."""
    if not isinstance(batch, Mapping):
        return {"input_ids": batch[0]}, batch[1].contiguous(), slice(None)
    targets = _targets(batch)
    kept = (targets != IGNORED).flatten().nonzero()[:, 0]
    if not len(kept):
        raise InputError(f"A batch has no token to predict: all of its labels are {IGNORED}.")
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "shift_labels")}
    return inputs, targets, kept


def _targets(batch: Mapping[str, Tensor]) -> Tensor:
    """Each position's next token, or IGNORED."""
    if "input_ids" not in batch:
        raise InputError(f"A batch needs input_ids, and this one has {', '.join(batch)}.")
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    labels = batch.get("labels")
    if labels is None:
        labels = batch["input_ids"]
        mask = batch.get("attention_mask")
        if mask is not None:  # padding predicts nothing either
            labels = labels.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), IGNORED)
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def _mean_loss(logits: Tensor, targets: Tensor, kept: Tensor | slice) -> Tensor:
    if product := product_of(logits):
        return head_loss(product[0].flatten(0, -2)[kept], product[1], targets.flatten()[kept])
    return cross_entropy(logits.float().flatten(0, -2), targets.flatten(), ignore_index=IGNORED)


def _scores(logits: Tensor, targets: Tensor, kept: Tensor | slice) -> Tensor:
    """[2, tokens]: the loss, and whether the likeliest token was right."""
    targets = targets.flatten()[kept]
    if product := product_of(logits):
        return head_scores(product[0].flatten(0, -2)[kept], product[1], targets)
    rows = logits.flatten(0, -2)[kept].float()
    return torch.stack([cross_entropy(rows, targets, reduction="none"), rows.argmax(1) == targets])
