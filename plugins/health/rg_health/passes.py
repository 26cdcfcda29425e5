"""Looks at the job's own forward passes, and changes nothing in them.

In every pass it checks the outputs of a few large parts of the model. One step after a NaN has
arisen, all weights are NaN, so the layer where it began can only be caught in the act. In the step
before a reading, it is *armed*: it also measures attention and the blocks' outputs, once each.

The hooks are torch's global ones. Those on a layer would be copied and pickled with the model, and
would switch off the fused evaluation of nn.TransformerEncoderLayer.
"""

import contextlib
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from rg_inspect.modules import layers_of
from rg_inspect.shards import is_dtensor

from .attention import CALLS, attention_figures
from .weights import to_lists

_ATTENTION = re.compile("attention|attn", re.I)
_MOST_UNREAD_SUMS = 20_000


@attrs.frozen
class NonFinite:
    """Where a NaN or an infinity was first seen."""

    step: int
    layer: str | None


class PassMeter:
    """Measures a model's passes from `attach` until `detach`."""

    def __init__(self, model: nn.Module) -> None:
        layers = layers_of(model)
        self.blocks = _blocks(layers)  # these three are names by module
        self.attention_layers = {
            layer: name for name, layer in layers.items() if _ATTENTION.search(type(layer).__name__)
        }
        self._checked = _layers_outside(self.blocks, layers) | self.blocks
        self._layers = layers

        self.step = 0  # the one that the passes now belong to
        self.is_armed = False
        self.is_paused = False
        self.last_layer: str | None = None  # the block, or layer outside them, that ended a pass
        self.failure: Exception | None = None  # the first, which the job must not see
        self._handles: list[Any] = []
        self._running: list[nn.Module] = []  # while armed, from the outermost layer inwards
        self._entered: set[nn.Module] = set()  # since it was armed
        self._interceptor = _Interceptor(self._see_call)
        self._attention: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._unread_sums: list[tuple[NonFinite, Tensor]] = []  # of outputs, still on a GPU
        self._non_finite: NonFinite | None = None

    def attach(self) -> None:
        if self._handles:
            return
        self._handles = [
            register_module_forward_pre_hook(_weak_hook(self._before)),
            register_module_forward_hook(_weak_hook(self._after), always_call=True),
        ]
        weakref.finalize(self, _remove, self._handles)  # a job may drop its recorder unclosed

    def detach(self) -> None:
        _remove(self._handles)
        self.disarm()

    def disarm(self) -> None:
        """Stop measuring, and forget what has been measured."""
        self.is_armed = False
        self._entered.clear()
        self._attention = {}
        self._outputs = {}
        if self._running:  # an interrupt has ended a pass
            self._running.clear()
            self._interceptor.__exit__(None, None, None)

    def read_attention(self) -> dict[str, list[float]]:
        return dict(zip(self._attention, to_lists(list(self._attention.values())), strict=True))

    def read_outputs(self) -> dict[str, float]:
        """The root mean square of each block's output."""
        values = to_lists(list(self._outputs.values()))
        return {name: value for name, (value,) in zip(self._outputs, values, strict=True)}

    def take_non_finite(self) -> NonFinite | None:
        """The first output since the last call that was not finite."""
        first = self._non_finite
        sums = to_lists([total for _, total in self._unread_sums])
        for (place, _), (total,) in zip(self._unread_sums, sums, strict=True):
            if first is None and not math.isfinite(total):
                first = place
        self._unread_sums = []
        self._non_finite = None
        return first

    def _before(self, layer: nn.Module, *_: Any) -> None:
        if not self.is_armed or layer in self._entered:
            return
        if (layer in self.blocks or layer in self.attention_layers) and self._is_training(layer):
            self._entered.add(layer)
            if not self._running:
                self._interceptor.__enter__()
            self._running.append(layer)

    def _after(self, layer: nn.Module, _inputs: Any, output: Any) -> None:
        is_measured = bool(self._running) and self._running[-1] is layer
        if is_measured:
            self._running.pop()
            if not self._running:
                self._interceptor.__exit__(None, None, None)

        name = self._checked.get(layer)
        if name is None or not self._is_training(layer):
            return
        if not _is_in_backward_pass():  # where checkpointing runs the blocks again
            self.last_layer = name
        values = _main_tensor(output)
        if values is None:
            return
        with self._unnoticed():
            self._check(name, values.detach())
            if is_measured and layer in self.blocks:
                self._outputs[name] = _root_mean_square(values.detach())

    def _is_training(self, layer: nn.Module) -> bool:
        """Many jobs train in eval mode, and checkpointing may run a layer without gradients."""
        if self.is_paused or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return False
        return layer.training or torch.is_grad_enabled()

    def _check(self, name: str, values: Tensor) -> None:
        if self._non_finite or len(self._unread_sums) > _MOST_UNREAD_SUMS:
            return
        total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
        if not total.is_cpu:
            self._unread_sums.append((NonFinite(self.step, name), total[None]))
        elif not math.isfinite(total.item()):
            self._non_finite = NonFinite(self.step, self._origin(name))

    def _origin(self, name: str) -> str | None:
        """The weights are to blame if some are not finite. Otherwise it is this layer."""
        is_finite = {}
        for prefix, layer in self._layers.items():
            for leaf, parameter in layer.named_parameters(recurse=False):
                if not is_dtensor(parameter) and parameter.requires_grad:
                    total = parameter.detach().sum(dtype=torch.float32).item()
                    is_finite[f"{prefix}.{leaf}".lstrip(".")] = math.isfinite(total)
        return name if all(is_finite.values()) else origin_among(is_finite)

    def _see_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        layer = self._running[-1]
        name = self.attention_layers.get(layer, self.blocks.get(layer, ""))
        if name in self._attention:
            return
        tensor = args[0] if args else next(iter(kwargs.values()))
        with self._unnoticed(), torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
            figures = attention_figures(function, args, kwargs, layer in self.attention_layers)
            if figures is not None and _is_plain(figures):
                self._attention[name] = figures

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """Keep the block's errors from the job, and its operations from selective checkpointing."""
        has_modes = torch._C._len_torch_dispatch_stack() > 0
        try:
            with _disable_current_modes() if has_modes else contextlib.nullcontext():
                yield
        except Exception as error:
            self.failure = self.failure or error


def origin_among(is_finite: Mapping[str, bool]) -> str | None:
    """Of weights in the model's order, the last that is not finite, unless none is left finite.

    A NaN in the backward pass spreads from where it arose to the earlier layers.
    """
    broken = [name for name, finite in is_finite.items() if not finite]
    if not broken or len(broken) == len(is_finite) > 1:
        return None
    return broken[-1]


def is_compiler_in_use() -> bool:
    """Whether anything in this process has been handed to torch.compile."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    backends = getattr(eval_frame, "cached_backends", {})
    return any(backends.values())


def is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile runs any of it. It marks the parameters of what it has traced."""
    for layer in model.modules():
        if hasattr(layer, "_orig_mod") or getattr(layer, "_compiled_call_impl", None):
            return True
    return any(hasattr(each, "_dynamo_static_input_type") for each in model.parameters())


class _Interceptor(TorchFunctionMode):
    """Shows the arguments of each call that may be attention to a function."""

    def __init__(self, see: Callable[[Callable[..., Any], Any, Any], None]) -> None:
        super().__init__()
        self._see = weakref.WeakMethod(see)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in CALLS:
            see = self._see()
            if see:
                see(func, args, kwargs)
        return func(*args, **kwargs)


def _is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def _weak_hook(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def hook(*arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return
        alive = reference()
        if alive:
            alive(*arguments)

    return hook


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


def _blocks(layers: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """The outermost members of a list of like layers that have layers of their own."""
    members: set[nn.Module] = set()
    for layer in layers.values():
        if isinstance(layer, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            kinds = Counter(type(child) for child in layer.children())
            for child in layer.children():
                is_repeated = kinds[type(child)] > 1 or isinstance(layer, nn.ModuleList)
                is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
                if is_repeated and not is_list and any(child.children()):
                    # A wrapper has the name of what it wraps, which is what `layers` holds.
                    members.add(getattr(child, "_checkpoint_wrapped_module", child))

    blocks: dict[nn.Module, str] = {}
    for name, layer in layers.items():
        if layer in members and not _is_inside(name, blocks):
            blocks[layer] = name
    return blocks


def _layers_outside(
    blocks: Mapping[nn.Module, str], layers: Mapping[str, nn.Module]
) -> dict[nn.Module, str]:
    """The layers that hold a matrix and are in no block, such as an embedding and a head."""
    outside = {}
    for name, layer in layers.items():
        parameters = [p for p in layer.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        if name and any(p.ndim > 1 for p in parameters) and not _is_inside(name, blocks):
            outside[layer] = name
    return outside


def _is_inside(name: str, blocks: Mapping[nn.Module, str]) -> bool:
    return any(name.startswith(f"{block}.") for block in blocks.values())


def _main_tensor(output: Any) -> Tensor | None:
    """A layer's output, or the first of several."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list) and output:
        output = output[0]
    is_usable = _is_plain(output) and output.is_floating_point() and output.numel() > 0
    return output if is_usable else None


def _is_plain(value: Any) -> bool:
    """Whether it is an ordinary tensor with values, and not one of vmap, of a trace, or sharded."""
    if type(value) is not Tensor or value.is_nested or value.is_meta:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(value)


def _root_mean_square(values: Tensor) -> Tensor:
    """As a tensor [1]."""
    wide = torch.promote_types(values.dtype, torch.float32)
    lines = torch.linalg.vector_norm(values, dim=-1, dtype=wide)
    norm = torch.linalg.vector_norm(lines, dtype=torch.float64)
    return norm[None] / math.sqrt(values.numel())
