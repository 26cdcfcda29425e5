"""Finds a model's attention layers, and the rows that make each head's queries and keys."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from rgcore import InputError, select

# The names of the submodules that project to queries and keys, in each of three arrangements.
SEPARATE = (("q", "k"), ("q_proj", "k_proj"), ("query", "key"), ("wq", "wk"))
FUSED = ("c_attn", "qkv_proj", "qkv", "Wqkv")  # all queries, then all keys, then all values
INTERLEAVED = "query_key_value"  # a query, a key and a value for one head after another

# The names of the attributes that give the number of heads.
HEADS = ("heads", "num_heads", "n_head", "n_heads", "num_attention_heads")
KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")

QK_NORM = re.compile(r"(q|k|qk|query|key)_?(layer_?)?norm")


class Rows(NamedTuple):
    """Views of a layer's weight, and of any bias, each as [heads, head size, inputs]."""

    queries: list[Tensor]
    keys: list[Tensor]


class Layer:
    """An attention module whose logits scale with its query rows, and with its key rows."""

    def __init__(self, name: str, module: nn.Module, projections: tuple[str, ...]) -> None:
        self.name = name
        self.module = module
        self._projections = projections
        self._check_logits()

        heads = self._setting(*HEADS)
        if not isinstance(heads, int):
            raise self.refusal(f"it has no number of heads, under any of {', '.join(HEADS)}")
        self.heads = heads
        self.rows()  # so that projections that cannot be scaled are refused before training

    def refusal(self, reason: str) -> InputError:
        """The error that says why this layer cannot be clipped."""
        return _refusal(self.name, self.module, reason)

    def scale_logits(self, factors: Tensor) -> None:
        """Multiply each head's logits by its factor, by scaling rows in place."""
        queries, keys = self.rows()
        key_heads = len(keys[0])
        if key_heads == self.heads:
            scaled = queries + keys
            factors = factors.sqrt()
        else:  # scaling a shared key would change the other heads of its group
            scaled = queries
        for rows in scaled:
            rows.mul_(factors[:, None, None])

    def rows(self) -> Rows:
        """Look the rows up afresh, since a later intervention may have replaced a projection."""
        if len(self._projections) == 2:
            return self._separate_rows()
        if self._projections[0] == INTERLEAVED:
            return self._interleaved_rows()
        return self._fused_rows()

    def _separate_rows(self) -> Rows:
        queries = self._tensors(self._projections[0])
        keys = self._tensors(self._projections[1])
        head_size = self._divide(len(queries[0]), self.heads)
        key_heads = self._divide(len(keys[0]), head_size)
        self._divide(self.heads, key_heads)  # each key head must serve a whole group of queries
        return Rows(_by_head(queries, head_size), _by_head(keys, head_size))

    def _interleaved_rows(self) -> Rows:
        tensors = self._tensors(INTERLEAVED)
        head_size = self._divide(len(tensors[0]), 3 * self.heads)
        # [heads, query or key or value, head size, inputs]
        parts = [tensor.unflatten(0, (self.heads, 3, head_size)) for tensor in tensors]
        return Rows(queries=[part[:, 0] for part in parts], keys=[part[:, 1] for part in parts])

    def _fused_rows(self) -> Rows:
        tensors = self._tensors(self._projections[0])
        key_heads = self._setting(*KEY_HEADS) or self.heads
        head_size = self._divide(len(tensors[0]), self.heads + 2 * key_heads)
        keys_start = self.heads * head_size
        keys_stop = keys_start + key_heads * head_size
        queries = [tensor[:keys_start] for tensor in tensors]
        keys = [tensor[keys_start:keys_stop] for tensor in tensors]
        return Rows(_by_head(queries, head_size), _by_head(keys, head_size))

    def _check_logits(self) -> None:
        """Refuse a layer whose logits are hidden, or are known not to scale with its rows."""
        for name, child in self.module.named_children():
            if QK_NORM.fullmatch(name) and not isinstance(child, nn.Identity):
                raise self.refusal(f"its {name} (QK-norm) undoes any scaling of the rows")
        if self._setting("attn_logit_softcapping"):
            raise self.refusal("it soft-caps its logits, so they do not scale with the rows")
        kernel = self._setting("_attn_implementation")
        if kernel not in (None, "sdpa", "eager"):
            raise self.refusal(f'{kernel} hides its logits, which "sdpa" and "eager" do not')

    def _tensors(self, name: str) -> list[Tensor]:
        """A projection's weight, and its bias if it has one, each with an output to a row."""
        projection = self.module.get_submodule(name)
        parameters = dict(projection.named_parameters())
        if parameters.keys() - {"bias"} != {"weight"} or parameters["weight"].ndim != 2:
            raise self.refusal(f"its {name} is not one dense weight matrix")
        if not all(parameter.requires_grad for parameter in parameters.values()):
            raise self.refusal(f"its {name} is frozen")

        weight = parameters["weight"].detach()
        if type(projection).__name__ == "Conv1D":  # GPT-2 stores [inputs, outputs]
            weight = weight.T
        if "bias" not in parameters:
            return [weight]
        return [weight, parameters["bias"].detach()[:, None]]

    def _divide(self, total: int, parts: int) -> int:
        """A division that must be exact, if the projections are arranged as their names say."""
        if total % parts:
            raise self.refusal(f"its projections do not divide into {self.heads} heads")
        return total // parts

    def _setting(self, *names: str) -> Any:
        """The first of these attributes that the module has, or else its config; or None."""
        config = getattr(self.module, "config", None)
        for owner in (self.module, config):
            for name in names:
                value = getattr(owner, name, None)
                if value is not None:
                    return value
        return None


def find_layers(network: nn.Module, skip: Sequence[str]) -> list[Layer]:
    """Every attention layer that is not skipped. One that cannot be clipped is refused."""
    modules = dict(network.named_modules())
    skipped = select(modules, skip, "qk-clip.skip")

    layers = []
    for name, module in modules.items():
        projections = _projections(module)
        if projections and not any(_is_inside(name, outer) for outer in skipped):
            layers.append(Layer(name, module, projections))

    # An attention module that was overlooked would go unclipped without a word.
    accounted_for = [*skipped, *(layer.name for layer in layers)]
    for name, module in modules.items():
        if not re.search("Attention|Attn", type(module).__name__):
            continue
        if not any(_is_inside(name, other) or _is_inside(other, name) for other in accounted_for):
            raise _refusal(name, module, "it has no query and key projections under known names")

    if not layers:
        raise InputError(f"qk-clip finds no attention layer to clip in {type(network).__name__}.")
    return layers


def _projections(module: nn.Module) -> tuple[str, ...]:
    """The names of the children that make queries and keys: two, one, or none."""
    children = {name for name, _ in module.named_children()}
    for pair in SEPARATE:
        if children.issuperset(pair):
            return pair
    for name in (*FUSED, INTERLEAVED):
        if name in children:
            return (name,)
    return ()


def _by_head(tensors: list[Tensor], head_size: int) -> list[Tensor]:
    return [tensor.unflatten(0, (-1, head_size)) for tensor in tensors]


def _is_inside(name: str, outer: str) -> bool:
    """Whether the module `name` is `outer` or a part of it. The whole model's name is empty."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def _refusal(name: str, module: nn.Module, reason: str) -> InputError:
    return InputError(
        f"qk-clip cannot clip {name or 'the model'} ({type(module).__name__}): {reason}. "
        "Remove qk-clip, or list that module in its skip option."
    )
