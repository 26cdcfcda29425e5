"""A causal language model as rg sees it: its matrices, loss and metrics."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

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
CPU_PASS = 2**25
GPU_PASS = 2**27
TRIAL_TOKENS = 8
LEAK = 1e-4  # of a token's effect on its own logits; rounding is far below it


class Unpacked(NamedTuple):
    """A batch of either form, as the module and the loss need it."""

    inputs: dict[str, Any]  # the module's keyword arguments
    targets: Tensor  # [batch, time]: each position's next token, or IGNORED
    kept: Tensor | slice  # the positions that count, once batch and time are flattened


class CausalModel(Model):
    """A model of transformers, on rg's fast loss.

    A batch is (inputs, targets), or a dict as transformers takes, whose labels are not shifted.
    """

    module: Any

    def __init__(self, module: Any, data: DataInfo) -> None:
        adapt(module)
        super().__init__(module, describe(module))

        parameters = dict(module.named_parameters())
        hidden = [name for name, info in self.matrices.items() if info.role == "hidden"]
        self._hidden_outputs = max(1, sum(len(parameters[name]) for name in hidden))

        # The trial pass finds out both of these.
        self._may_join_batches = False
        self._has_loss_function = True
        if module.device.type != "meta":
            with explained(f"{type(module).__name__} cannot run with this model.config"):
                self._try_out(data)
        module.train()

    def batches_per_pass(self, batch: Batch) -> int:
        # Dicts differ in their numbers of labelled tokens, so they are never joined.
        if isinstance(batch, Mapping) or not self._may_join_batches:
            return 1
        budget = CPU_PASS if self.module.device.type == "cpu" else GPU_PASS
        return max(1, budget // (batch[0].numel() * self._hidden_outputs))

    def loss_terms(self, batch: Batch) -> int:
        """The number of tokens that are predicted."""
        if not isinstance(batch, Mapping):
            return int(batch[1].numel())
        return int((_targets(batch) != IGNORED).sum())

    def loss(self, batch: Batch) -> Tensor:
        """The mean cross-entropy, with any further terms of the model's own, such as a router's.

        The module is given rg's loss as its `loss_function`, and its forward pass adds the rest.
        """
        unpacked = _unpack(batch)
        was_called = False

        def loss_function(logits: Tensor, *_: object, **__: object) -> Tensor:
            nonlocal was_called
            was_called = True
            return _mean_loss(logits, unpacked)

        inputs = dict(unpacked.inputs)
        if self._has_loss_function:  # without labels, the module would not call it
            inputs["labels"] = unpacked.targets
        self.module.loss_function = loss_function
        try:
            with replacing_attention():
                output = self._forward(inputs)
        finally:
            del self.module._loss_function  # where the property's setter has put it
        if was_called:
            return output.loss

        # A few older models compute a loss themselves, and some of those shift the labels.
        self._has_loss_function = False
        if _has_auxiliary_loss(output):
            raise InputError(f"rg cannot add the auxiliary loss of {type(self.module).__name__}.")
        return _mean_loss(output.logits, unpacked)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Means over tokens. The loss is the cross-entropy alone."""
        scores = []
        for batch in batches:
            unpacked = _unpack(batch)
            scores.append(_scores(self._forward(unpacked.inputs).logits, unpacked))
        loss, accuracy = torch.cat(scores, dim=1).cpu().double().mean(1)
        return {"loss": float(loss), "perplexity": float(loss.exp()), "accuracy": float(accuracy)}

    def _forward(self, inputs: dict[str, Any]) -> Any:
        with deferring(self.module.get_output_embeddings()):
            return self.module(**inputs, use_cache=False, return_dict=True)

    @torch.no_grad()
    def _try_out(self, data: DataInfo) -> None:
        """Run once, to find a config that cannot run, or a model that could read its targets."""
        # Two sequences that differ only in their last token. The first few IDs are often special.
        length = min(TRIAL_TOKENS, data.input_size)
        tokens = torch.arange(3, 3 + length).repeat(2, 1)
        tokens[1, -1] += 1
        tokens %= data.classes
        self.module.eval()
        output = self._forward({"input_ids": tokens})

        # Full logits take too much memory to be joined, and a router's loss is of one batch.
        is_deferred = product_of(output.logits) is not None
        self._may_join_batches = is_deferred and not _has_auxiliary_loss(output)

        change = (output.logits[0] - output.logits[1]).abs().amax(1)  # [time]
        if (change[:-1] > LEAK * change[-1]).any():
            raise InputError(
                f"With this config, {type(self.module).__name__} is not causal: a token changes "
                "the logits before it, so the model could read what it is to predict."
            )
        self.loss((tokens, tokens))


def _has_auxiliary_loss(output: Any) -> bool:
    return getattr(output, "aux_loss", None) is not None


def _unpack(batch: Batch) -> Unpacked:
    if not isinstance(batch, Mapping):
        return Unpacked({"input_ids": batch[0]}, batch[1].contiguous(), slice(None))

    targets = _targets(batch)
    kept = (targets != IGNORED).flatten().nonzero()[:, 0]
    if len(kept) == 0:
        raise InputError(f"A batch has no token to predict: all of its labels are {IGNORED}.")
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "shift_labels")}
    return Unpacked(inputs, targets, kept)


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
        if mask is not None:
            # Padding is not predicted, and it predicts nothing either.
            is_padding = mask == 0
            follows_padding = is_padding.roll(1, 1)
            labels = labels.masked_fill(is_padding | follows_padding, IGNORED)
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def _mean_loss(logits: Tensor, batch: Unpacked) -> Tensor:
    """The mean cross-entropy. Deferred logits are never computed in full."""
    targets = batch.targets.flatten()
    product = product_of(logits)
    if product is None:
        return cross_entropy(logits.float().flatten(0, -2), targets, ignore_index=IGNORED)
    hidden = product.hidden.flatten(0, -2)[batch.kept]
    return head_loss(hidden, product.weight, targets[batch.kept])


def _scores(logits: Tensor, batch: Unpacked) -> Tensor:
    """[2, tokens]: each token's loss, and whether the likeliest token was right."""
    targets = batch.targets.flatten()[batch.kept]
    product = product_of(logits)
    if product is not None:
        hidden = product.hidden.flatten(0, -2)[batch.kept]
        return head_scores(hidden, product.weight, targets)

    rows = logits.flatten(0, -2)[batch.kept].float()
    losses = cross_entropy(rows, targets, reduction="none")
    is_right = rows.argmax(1) == targets
    return torch.stack([losses, is_right])
