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

from .common import UnreadableError, dense, live_layer, skip_all
from .names import leaf

ALIGNED = 0.9  # the cosine of u and W v, once the power iteration has run
_PARAMETRIZED = re.compile(
    r"(?P<prefix>(?:.*\.)?)parametrizations\.(?P<attribute>[^.]+)\.(?P<part>.+)"
)
_UNKNOWN = (
    "a parametrization computes its layer's weight, and a file does not hold its code. "
    "Inspect the live module"
)
_GENERATORS = threading.Lock()  # torch's are global, and matrices are read from several threads


@contextlib.contextmanager
def _fixed_random_numbers(device: torch.device) -> Iterator[None]:
    """Seed torch's generators, and put the caller's back afterwards.

    A parametrization may draw random numbers even in evaluation mode.
    """
    gpus = [device] if device.type == "cuda" else []
    with _GENERATORS, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        yield


def _at_least_float32(tensor: Tensor) -> Tensor:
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
        g = _at_least_float32(dense(self.g, tensors))
        stored = dense(self.v, tensors)
        v = _at_least_float32(stored)
        axes = [axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1]
        norms = torch.linalg.vector_norm(v, dim=axes, keepdim=True)
        return (v * (g / norms)).to(stored.dtype)


@attrs.frozen
class SpectralNormed(View):
    """W / (u^T W v), with the stored u and v. They also tell which of two axes is u's."""

    original: View
    u: View
    v: View
    axes: tuple[int, ...]  # the one or two axes of W that are as long as u

    def read(self, tensors: Tensors) -> Tensor:
        stored = dense(self.original, tensors)
        weight = _at_least_float32(stored)
        u = _at_least_float32(dense(self.u, tensors))
        v = _at_least_float32(dense(self.v, tensors))

        # W v along each possible axis. The first is torch's default, and the second is taken only
        # if u clearly points its way.
        images = [(weight.movedim(axis, 0).flatten(1) * v).sum(1) for axis in self.axes]
        cosines = [float(torch.cosine_similarity(u, image, dim=0)) for image in images]
        image = images[-1] if cosines[-1] > max(ALIGNED, cosines[0]) else images[0]

        sigma = (u * image).sum()
        return (weight / sigma).to(stored.dtype)


@attrs.frozen
class Parametrized(View):
    """What a live chain of parametrizations gives. A copy runs, so no state of theirs advances."""

    chain: nn.Module = attrs.field(repr=False)
    parts: tuple[tuple[str, View], ...]  # by their names within the chain
    steps: tuple[str, ...]  # its classes, so that two functions of one tensor are not taken as tied

    def read(self, tensors: Tensors) -> Tensor:
        own = dict[str, Tensor](self.chain.named_parameters(remove_duplicate=False))
        own |= self.chain.named_buffers(remove_duplicate=False)

        # As deepcopy's memo, these take the place of the chain's own tensors in the copy.
        copies = {id(own[name]): dense(view, tensors).clone() for name, view in self.parts}
        device = next(iter(copies.values())).device
        chain = copy.deepcopy(self.chain, copies).eval()

        without_autocast = torch.autocast(device.type, enabled=False)
        with torch.no_grad(), without_autocast, _fixed_random_numbers(device):
            weight: Tensor = chain.forward()
        return weight


class ReparametrisedLayout(Layout):
    """The weight that pruning, weight norm, spectral norm or `parametrize` computes.

    Both of torch's interfaces: hooks with suffixed names, and `parametrizations`.
    """

    order = 20

    def apply(self, inventory: Inventory) -> None:
        # A norm's own tensors may be pruned, so pruning is undone first.
        for name in inventory:
            _undo_pruning(inventory, name)

        # By a layer's prefix and attribute: from each part's name in the chain to its full name.
        chains: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name in inventory:
            match = _PARAMETRIZED.fullmatch(name)
            if match:
                chains[match["prefix"], match["attribute"]][match["part"]] = name
            else:
                _undo_hook(inventory, name)

        for (prefix, attribute), parts in chains.items():
            try:
                _undo_chain(inventory, prefix, attribute, parts)
            except UnreadableError as error:
                skip_all(inventory, parts.values(), str(error))


def _computed_name(inventory: Inventory, name: str, suffix: str) -> str | None:
    """`weight` for `weight_orig`, if the name has that suffix and `weight` is not itself stored."""
    stem = name.removesuffix(suffix)
    if name.endswith(suffix) and stem not in inventory:
        return stem
    return None


def _undo_pruning(inventory: Inventory, name: str) -> None:
    """torch.nn.utils.prune stores NAME_orig and NAME_mask."""
    stem = _computed_name(inventory, name, "_orig")
    if stem is None:
        return
    original = inventory[name]
    mask = inventory.get(f"{stem}_mask")
    if mask and mask.shape == original.shape:
        _replace(inventory, stem, [name, mask.name], Masked(original.view, mask.view))


def _undo_hook(inventory: Inventory, name: str) -> None:
    """Spectral norm stores NAME_orig, NAME_u and NAME_v. Weight norm stores NAME_g and NAME_v."""
    stem = _computed_name(inventory, name, "_orig")
    if stem is not None:
        is_undone = _undo_spectral_norm(inventory, stem, [name, f"{stem}_u", f"{stem}_v"])
        if not is_undone:
            inventory.skip(name, "its layer computes a weight from it, in an unknown way")

    stem = _computed_name(inventory, name, "_g")
    if stem is not None:
        _undo_weight_norm(inventory, stem, [f"{stem}_v", name])


def _undo_chain(inventory: Inventory, prefix: str, attribute: str, parts: dict[str, str]) -> None:
    """A live chain of parametrizations is run. In a file, only torch's two norms are known."""
    name = prefix + attribute
    chain = inventory.layers.get(f"{prefix}parametrizations.{attribute}")
    if chain is not None:
        _undo_live_chain(inventory, name, chain, parts)
        return

    is_undone = False
    if parts.keys() == {"original0", "original1"}:
        is_undone = _undo_weight_norm(inventory, name, [parts["original1"], parts["original0"]])
    elif parts.keys() == {"original", "0._u", "0._v"}:
        names = [parts["original"], parts["0._u"], parts["0._v"]]
        is_undone = _undo_spectral_norm(inventory, name, names)
    if not is_undone:
        raise UnreadableError(_UNKNOWN)


def _undo_live_chain(
    inventory: Inventory, name: str, chain: nn.Module, parts: dict[str, str]
) -> None:
    views = tuple((own_name, inventory[part].view) for own_name, part in parts.items())
    steps = tuple(type(step).__name__ for step in chain.children())
    view = Parametrized(chain, views, steps)
    try:
        weight = view.read(inventory.checkpoint.tensors)  # only running it tells its shape
    except Exception as error:  # the chain is the user's code
        raise UnreadableError(f"its layer's parametrization failed: {first_line(error)}") from error

    entry = MatrixRef(name, tuple(weight.shape), dtype_name(weight.dtype), view)
    inventory.replace(list(parts.values()), entry)


def _undo_weight_norm(inventory: Inventory, name: str, parts: list[str]) -> bool:
    """Replace the parts, v and g, by their weight. Returns False if their shapes do not fit."""
    v, g = map(inventory.get, parts)
    if not v or not g or len(g.shape) not in (0, len(v.shape)):
        return False

    # g is one number, or one for each position along one axis of v.
    long_axes = [axis for axis, side in enumerate(g.shape) if side > 1]
    if len(long_axes) > 1 or any(g.shape[axis] != v.shape[axis] for axis in long_axes):
        return False
    _replace(inventory, name, parts, WeightNormed(g.view, v.view))
    return True


def _undo_spectral_norm(inventory: Inventory, name: str, parts: list[str]) -> bool:
    """Replace the parts, W, u and v, by their weight. Returns False if their shapes do not fit."""
    weight, u, v = map(inventory.get, parts)
    if not weight or not u or not v or u.entries * v.entries != weight.entries:
        return False

    # A live layer's hook says which axis is u's. In a file, it is one that is as long as u.
    axes = [axis for axis, side in enumerate(weight.shape) if (side,) == u.shape][:2]
    hooks = getattr(live_layer(inventory, name), "_forward_pre_hooks", {})
    for hook in hooks.values():
        if isinstance(hook, SpectralNorm) and hook.name == leaf(name):
            axes = [hook.dim]
    if not axes:
        return False
    _replace(inventory, name, parts, SpectralNormed(weight.view, u.view, v.view, tuple(axes)))
    return True


def _replace(inventory: Inventory, name: str, parts: list[str], view: View) -> None:
    """List the computed weight in place of its parts, the first of which has its shape."""
    first = inventory[parts[0]]
    inventory.replace(parts, MatrixRef(name, first.shape, first.dtype, view))
