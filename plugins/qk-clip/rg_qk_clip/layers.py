"""Finds a model's attention layers, and the rows that make each head's queries and keys."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rgcore import InputError, select

SEPARATE = (("q", "k"), ("q_proj", "k_proj"), ("query", "key"), ("wq", "wk"))
FUSED = ("c_attn", "qkv_proj", "qkv", "Wqkv")  # all queries, then all keys, then all values
INTERLEAVED = "query_key_value"  # a query, a key and a value for one head after another
HEADS = ("heads", "num_heads", "n_head", "n_heads", "num_attention_heads")
KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
QK_NORM = re.compile(r"(q|k|qk|query|key)_?(layer_?)?norm")


class Layer:
    """An attention module whose logits scale with its query rows, and with its key rows."""

    def __init__(self, name: str, module: nn.Module, projections: tuple[str, ...]) -> None:
        self.name, self.module, self._projections = name, module, projections
        for child_name, child in module.named_children():
            if QK_NORM.fullmatch(child_name) and not isinstance(child, nn.Identity):
                raise self.refusal(f"its {child_name} (QK-norm) undoes any scaling of the rows")
        if self._setting("attn_logit_softcapping"):
            raise self.refusal("it soft-caps its logits, so they do not scale with the rows")
        if (kernel := self._setting("_attn_implementation")) not in (None, "sdpa", "eager"):
            raise self.refusal(f'{kernel} hides its logits, which "sdpa" and "eager" do not')
        if not isinstance(heads := self._setting(*HEADS), int):
            raise self.refusal(f"it has no number of heads, under any of {', '.join(HEADS)}")
        self.heads = heads
        self.rows()

    def refusal(self, reason: str) -> InputError:
        return _refusal(self.name, self.module, reason)

    def rows(self) -> tuple[list[Tensor], list[Tensor]]:
        """Views of the queries' weight and bias, and of the keys', as [heads, head size, inputs].

        They are looked up afresh, since a later intervention may have replaced a projection.
        """
        first, last = self._tensors(self._projections[0]), self._tensors(self._projections[-1])
        if len(self._projections) == 2:
            size = self._share(len(first[0]), self.heads)
            self._share(self.heads, self._share(len(last[0]), size))
            queries, keys = first, last
        elif self._projections[0] == INTERLEAVED:
            size = self._share(len(first[0]), 3 * self.heads)
            parts = [x.unflatten(0, (self.heads, 3, size)) for x in first]
            return [x[:, 0] for x in parts], [x[:, 1] for x in parts]
        else:
            key_heads = self._setting(*KEY_HEADS) or self.heads
            size = self._share(len(first[0]), self.heads + 2 * key_heads)
            queries = [x[: self.heads * size] for x in first]
            keys = [x[self.heads * size : (self.heads + key_heads) * size] for x in first]
        shape = (-1, size)
        return [x.unflatten(0, shape) for x in queries], [x.unflatten(0, shape) for x in keys]

    def scale_logits(self, factors: Tensor) -> None:
        """Multiply each head's logits by its factor."""
        queries, keys = self.rows()
        if len(keys[0]) == self.heads:
            scaled, factors = [*queries, *keys], factors.sqrt()
        else:  # scaling a shared key would change the other heads of its group
            scaled = queries
        for rows in scaled:
            rows.mul_(factors[:, None, None])

    def _tensors(self, name: str) -> list[Tensor]:
        """A projection's weight, and its bias if it has one, each with an output to a row."""
        projection = self.module.get_submodule(name)
        parameters = dict(projection.named_parameters())
        if set(parameters) - {"bias"} != {"weight"} or parameters["weight"].ndim != 2:
            raise self.refusal(f"its {name} is not one dense weight matrix")
        if not all(parameter.requires_grad for parameter in parameters.values()):
            raise self.refusal(f"its {name} is frozen")
        weight = parameters.pop("weight").detach()
        is_transposed = type(projection).__name__ == "Conv1D"  # GPT-2 stores [inputs, outputs]
        biases = [bias.detach()[:, None] for bias in parameters.values()]
        return [weight.T if is_transposed else weight, *biases]

    def _share(self, total: int, parts: int) -> int:
        if total % parts:
            raise self.refusal(f"its projections do not divide into {self.heads} heads")
        return total // parts

    def _setting(self, *names: str) -> Any:
        """The first of these attributes that the module has, or else its config."""
        owners = (self.module, getattr(self.module, "config", None))
        values = (getattr(owner, name, None) for owner in owners for name in names)
        return next((value for value in values if value is not None), None)


def find_layers(network: nn.Module, skip: Sequence[str]) -> list[Layer]:
    """Every attention layer that is not skipped. One that cannot be clipped is refused."""
    modules = dict(network.named_modules())
    skipped = select(modules, skip, "qk-clip.skip")
    layers = [
        Layer(name, module, projections)
        for name, module in modules.items()
        if (projections := _projections(module)) and not any(_is_in(name, x) for x in skipped)
    ]
    known = [*skipped, *(layer.name for layer in layers)]
    for name, module in modules.items():
        is_attention = re.search("Attention|Attn", type(module).__name__)
        if is_attention and not any(_is_in(name, x) or _is_in(x, name) for x in known):
            raise _refusal(name, module, "it has no query and key projections under known names")
    if not layers:
        raise InputError(f"qk-clip finds no attention layer to clip in {type(network).__name__}.")
    return layers


def _projections(module: nn.Module) -> tuple[str, ...]:
    children = {name for name, _ in module.named_children()}
    candidates = (*SEPARATE, *((name,) for name in (*FUSED, INTERLEAVED)))
    return next((names for names in candidates if children.issuperset(names)), ())


def _is_in(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _refusal(name: str, module: nn.Module, reason: str) -> InputError:
    return InputError(
        f"qk-clip cannot clip {name or 'the model'} ({type(module).__name__}): {reason}. "
        "Remove qk-clip, or list that module in its skip option."
    )
