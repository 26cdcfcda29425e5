"""Turns what a torch Dataset gives into tensors, and says what is wrong if it cannot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgcore import InputError

Example = tuple[Tensor, Tensor] | dict[str, Tensor]  # or a batch of them
_OWN_LOSS = (
    "For regression or any other loss, give each example as a dict of tensors. The model then gets "
    "them as keywords, and returns the loss."
)


def as_example(given: Any) -> Example:
    """An (input, label) pair or a dict, of tensors. The caller says which example a fault is in."""
    if isinstance(given, Mapping) and given:
        return {key: _as_tensor(value, f'"{key}"') for key, value in given.items()}
    if not isinstance(given, tuple | list) or len(given) != 2:
        length = f" of {len(given)}" if isinstance(given, tuple | list) else ""
        raise InputError(
            f"it is a {type(given).__name__}{length}. It must be a pair (input, label), or a dict."
        )

    inputs = _as_tensor(given[0], "its input")
    label = _as_tensor(given[1], "its label")
    if label.is_floating_point() or label.is_complex():
        raise InputError(f"its label is {label.dtype}, and a class must be an integer. {_OWN_LOSS}")
    label = label.long()
    if label.numel() == 1:
        return torch.atleast_1d(inputs), label.reshape(())
    if inputs.is_floating_point() or inputs.ndim != 1 or inputs.shape != label.shape:
        raise InputError(
            f"its label has the shape {list(label.shape)}. It must be one class, or a token for "
            f"each token of the input. {_OWN_LOSS}"
        )
    return inputs.long(), label


def named_tensors(example: Example) -> dict[str, Tensor]:
    """The members of an example or of a batch, by name."""
    if isinstance(example, dict):
        return example
    return {"input": example[0], "label": example[1]}


def layout_of(example: Example) -> str:
    """The names, types and shapes of an example's tensors, in words."""
    tensors = sorted(named_tensors(example).items())
    return ", ".join(f"{name} {each.dtype} {list(each.shape)}" for name, each in tensors)


def _as_tensor(value: Any, name: str) -> Tensor:
    """A copy, since a Dataset may fill the same buffer again for its next example."""
    if isinstance(value, Tensor):
        tensor = value.detach().to("cpu", copy=True)
    elif isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        try:
            tensor = torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise InputError(f"{name} is not a number, or an array of numbers.") from None
    else:
        raise InputError(
            f"{name} is a {type(value).__name__}. Convert it to a number, an array or a tensor."
        )
    # NumPy's default type is float64, and rg's models are float32.
    return tensor.float() if tensor.is_floating_point() else tensor
