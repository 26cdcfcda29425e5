"""Weights that a layer computes from what it stores, as it does in evaluation mode."""

import contextlib
import copy
import re
import threading
from collections import defaultdict
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from rgcore import Inventory, Layout, MatrixRef, Tensors, View, dtype_name, first_line

from .common import dense, leaf, live_layer

ALIGNED = 0.9  # the cosine of u and W v, once the power iteration has run
_PARAMETRIZED = re.compile(r"((?:.*\.)?)parametrizations\.([^.]+)\.(.+)")
_UNKNOWN = (
    "a parametrization computes its layer's weight, and a file does not hold its code. "
    "Inspect the live module"
)
_GENERATORS = threading.Lock()  # torch's are global, and matrices are read from several threads


@contextlib.contextmanager
def _fixed_random_numbers(device: torch.device) -> Iterator[None]:
    """A parametrization may draw them even in evaluation mode. The caller's are put back."""
    gpus = [device] if device.type == "cuda" else []
    with _GENERATORS, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        yield


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@attrs.frozen
class Masked(View):
    """A pruned weight."""

    original: View
    mask: View

    def read(self, tensors: Tensors) -> Tensor:
        original = dense(self.original, tensors)
        return original * dense(self.mask, tensors).to(original.dtype)


@attrs.frozen
class WeightNormed(View):
    """g v / |v|, where the norm is over the axes along which g is constant."""

    g: View
    v: View

    def read(self, tensors: Tensors) -> Tensor:
        g, v = dense(self.g, tensors), dense(self.v, tensors)
        axes = [axis for axis in range(v.ndim) if not g.ndim or g.shape[axis] == 1]
        norms = torch.linalg.vector_norm(_wide(v), dim=axes, keepdim=True)
        return (_wide(v) * (_wide(g) / norms)).to(v.dtype)


@attrs.frozen
class SpectralNormed(View):
    """W / (u^T W v), with the stored u and v. They also tell which of two axes is u's."""

    original: View
    u: View
    v: View
    axes: tuple[int, ...]

    def read(self, tensors: Tensors) -> Tensor:
        stored = dense(self.original, tensors)
        weight, u, v = _wide(stored), _wide(dense(self.u, tensors)), _wide(dense(self.v, tensors))
        images = [(weight.movedim(axis, 0).flatten(1) * v).sum(1) for axis in self.axes]
        cosines = [float(torch.cosine_similarity(u, image, dim=0)) for image in images]
        image = images[-1] if cosines[-1] > max(ALIGNED, cosines[0]) else images[0]
        return (weight / (u * image).sum()).to(stored.dtype)


@attrs.frozen
class Parametrized(View):
    """What a live chain of parametrizations gives. A copy runs, so no state of theirs advances."""

    chain: nn.Module = attrs.field(repr=False)
    parts: tuple[tuple[str, View], ...]  # by their names within the chain
    steps: tuple[str, ...]  # its classes, so that two functions of one tensor are not taken as tied

    def read(self, tensors: Tensors) -> Tensor:
        own = dict[str, Tensor](self.chain.named_parameters(remove_duplicate=False))
        own |= self.chain.named_buffers(remove_duplicate=False)
        copies = {id(own[name]): dense(view, tensors).clone() for name, view in self.parts}
        device = next(iter(copies.values())).device
        chain = copy.deepcopy(self.chain, copies).eval()
        without_autocast = torch.autocast(device.type, enabled=False)
        with torch.no_grad(), without_autocast, _fixed_random_numbers(device):
            weight: Tensor = chain.forward()
        return weight


class ReparametrisedLayout(Layout):
    """Both of torch's interfaces: hooks with suffixed names, and `parametrizations`."""

    order = 20

    def apply(self, inventory: Inventory) -> None:
        # A norm's own tensors may be pruned, so pruning is undone first.
        for name in inventory:
            if name.endswith("_orig") and (stem := name.removesuffix("_orig")) not in inventory:
                mask = inventory.get(f"{stem}_mask")
                if mask and mask.shape == inventory[name].shape:
                    view = Masked(inventory[name].view, mask.view)
                    _put(inventory, stem, [name, mask.name], view)
        chains: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name in inventory:
            if found := _PARAMETRIZED.fullmatch(name):
                chains[found[1], found[2]][found[3]] = name
            elif name.endswith("_orig") and (stem := name.removesuffix("_orig")) not in inventory:
                if not _spectral_norm(inventory, stem, [name, f"{stem}_u", f"{stem}_v"]):
                    inventory.skip(name, "its layer computes a weight from it, in an unknown way")
            elif name.endswith("_g") and (stem := name.removesuffix("_g")) not in inventory:
                _weight_norm(inventory, stem, [f"{stem}_v", name])
        for (prefix, attribute), parts in chains.items():
            _chain(inventory, prefix, attribute, parts)


def _put(inventory: Inventory, name: str, parts: list[str], view: View) -> None:
    """The first part has the weight's shape."""
    first = inventory[parts[0]]
    inventory.replace(parts, MatrixRef(name, first.shape, first.dtype, view))


def _weight_norm(inventory: Inventory, name: str, parts: list[str]) -> bool:
    v, g = map(inventory.get, parts)
    if not v or not g or len(g.shape) not in (0, len(v.shape)):
        return False
    long_axes = [axis for axis, side in enumerate(g.shape) if side > 1]
    if len(long_axes) > 1 or any(g.shape[axis] != v.shape[axis] for axis in long_axes):
        return False
    _put(inventory, name, parts, WeightNormed(g.view, v.view))
    return True


def _spectral_norm(inventory: Inventory, name: str, parts: list[str]) -> bool:
    weight, u, v = map(inventory.get, parts)
    if not weight or not u or not v or u.entries * v.entries != weight.entries:
        return False
    axes = [axis for axis, side in enumerate(weight.shape) if (side,) == u.shape][:2]
    for hook in getattr(live_layer(inventory, name), "_forward_pre_hooks", {}).values():
        if isinstance(hook, SpectralNorm) and hook.name == leaf(name):
            axes = [hook.dim]
    if axes:
        _put(inventory, name, parts, SpectralNormed(weight.view, u.view, v.view, tuple(axes)))
    return bool(axes)


def _chain(inventory: Inventory, prefix: str, attribute: str, parts: dict[str, str]) -> None:
    name, reason = prefix + attribute, _UNKNOWN
    if (chain := inventory.layers.get(f"{prefix}parametrizations.{attribute}")) is not None:
        views = tuple((own, inventory[part].view) for own, part in parts.items())
        view = Parametrized(chain, views, tuple(type(step).__name__ for step in chain.children()))
        try:
            weight = view.read(inventory.checkpoint.tensors)  # only this tells its shape
        except Exception as error:  # of the user's code
            reason = f"its layer's parametrization failed: {first_line(error)}"
        else:
            entry = MatrixRef(name, tuple(weight.shape), dtype_name(weight.dtype), view)
            inventory.replace(list(parts.values()), entry)
            return
    elif parts.keys() == {"original0", "original1"}:
        if _weight_norm(inventory, name, [parts["original1"], parts["original0"]]):
            return
    elif parts.keys() == {"original", "0._u", "0._v"}:
        names = [parts["original"], parts["0._u"], parts["0._v"]]
        if _spectral_norm(inventory, name, names):
            return
    for part in parts.values():
        inventory.skip(part, reason)
