"""The conventions by which torch optimizers are stepped."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Closure = Callable[[], Tensor]  # as in torch: computes the loss and the gradients again


def has_modes(optimizer: object) -> bool:
    """Whether the optimizer has `train()` and `eval()`, as schedule-free ones do."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def step_optimizer(optimizer: Any, closure: Closure, needs_closure: bool = False) -> bool:
    """Call `optimizer.step`, and return whether it needed the closure.

    It gets the closure only if it must, since any other optimizer would compute a second gradient.
    """
    if not (needs_closure or getattr(optimizer, "needs_closure", False)):
        try:
            optimizer.step()
            return False
        except Exception as error:
            if "closure" not in f"{type(error).__name__} {error}".lower():
                raise
    optimizer.step(closure)
    return True
