"""The weights that a schedule-free optimizer means to be evaluated.

Such an optimizer takes its gradients at one point, and its result is another, an average. Its
`eval()` moves the parameters to that average, and its `train()` moves them back.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from rg_inspect.shards import local_values


@contextlib.contextmanager
def at_evaluation_point(optimizers: Iterable[Any], parameters: Sequence[Tensor]) -> Iterator[bool]:
    """Afterwards each optimizer is in the mode that it was in, and the parameters have their bits.

    It gives whether the parameters have moved. `optimizers` includes those inside wrappers.
    """
    with contextlib.ExitStack() as undo:
        has_moved = False
        for optimizer in optimizers:
            if _is_schedule_free(optimizer, parameters):
                has_moved |= _enter_eval_mode(optimizer, undo)
        yield has_moved


def _is_schedule_free(optimizer: Any, parameters: Sequence[Tensor]) -> bool:
    """Whether it has an average of these parameters, which it has not before its first step."""
    has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
    if not has_modes or isinstance(optimizer, nn.Module):  # as DeepSpeed's engine is
        return False
    accelerate = sys.modules.get("accelerate.optimizer")
    if accelerate and isinstance(optimizer, accelerate.AcceleratedOptimizer):
        return False  # it has both methods whatever it wraps, and only passes the calls on
    state = getattr(optimizer, "state", {})
    return any(state.get(parameter) for parameter in parameters)


def _enter_eval_mode(optimizer: Any, undo: contextlib.ExitStack) -> bool:
    """Returns False if the job has called `eval()` itself, and so must not be sent to `train()`."""
    tensors = [local_values(each) for group in optimizer.param_groups for each in group["params"]]
    # Going there and back rounds. The copies are in main memory, since the GPU is the job's.
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    flags = _flags(optimizer)
    try:
        optimizer.eval()
    finally:
        pairs = list(zip(tensors, copies, strict=True))
        has_switched = _flags(optimizer) != flags or not all(_same_bits(*pair) for pair in pairs)
        if has_switched:
            for tensor, copy in pairs:
                undo.callback(tensor.copy_, copy)
            undo.callback(optimizer.train)  # the last one added is called first
    return has_switched


def _flags(optimizer: Any) -> list[bool]:
    """Its mode is among these, under a name of its own."""
    tables = (vars(optimizer), *optimizer.param_groups)
    return [value for table in tables for value in table.values() if isinstance(value, bool)]


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.cpu().allclose(copy, rtol=0, atol=0, equal_nan=True)
