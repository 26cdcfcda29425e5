"""A second device for a machine that has none.

Its tensors say that they are on "meta", and keep their numbers on the CPU. As on a GPU, they refuse
to mix with CPU tensors and to become numpy arrays.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")


class Elsewhere(torch.Tensor):
    """A tensor on that device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, real.shape, dtype=real.dtype, device=DEVICE, **layout
        )
        tensor.real_tensor = real
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("The device exists only inside OtherDevice().")


class OtherDevice(TorchDispatchMode):
    """While it is entered, this thread can compute on `DEVICE`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        away = any(isinstance(x, Elsewhere) for x in tensors)
        if away and any(x.is_cpu and x.ndim > 0 for x in tensors):
            raise RuntimeError(f"{func} got tensors on two devices.")
        if kwargs.get("device") is not None:
            away, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map_only(Elsewhere, lambda x: x.real_tensor, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, Elsewhere, result) if away else result
