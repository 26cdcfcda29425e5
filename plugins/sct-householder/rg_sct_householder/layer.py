"""The factored layer, and putting it in a dense one's place."""

import attrs
import torch
from torch import Tensor, nn

from rgcore import InputError, MatrixInfo, Model, select
from rgcore.kernels import linear

from . import Sct
from .qr import householder
from .quantize import straight_through


class SpectralLinear(nn.Module):
    """U is [in, rank] and V is [out, rank]; the dense weight would be V diag(s) U^T."""

    def __init__(self, dense: nn.Linear, config: Sct) -> None:
        super().__init__()
        rank, self.quantize, self.dead_zone = config.rank, config.quantize, config.dead_zone
        if config.init == "dense":
            left, sigma, right = torch.linalg.svd(
                dense.weight.detach().double(), full_matrices=False
            )
            v, s, u = left[:, :rank], sigma[:rank], right[:rank].T
        else:
            v, u = (householder(torch.randn(1, side, rank))[0] for side in dense.weight.shape)
            s = torch.ones(rank)
        self.U, self.s, self.V = (
            nn.Parameter(x.to(dense.weight.dtype).contiguous(), dense.weight.requires_grad)
            for x in (u, s, v)
        )
        self.bias = dense.bias

    def last_product(self, x: Tensor) -> tuple[Tensor, Tensor]:
        u, v = (straight_through(f, self.quantize, self.dead_zone) for f in (self.U, self.V))
        return linear(x, u.T) * self.s, v

    def forward(self, x: Tensor) -> Tensor:
        return linear(*self.last_product(x), self.bias)


def factorise(config: Sct, model: Model) -> dict[str, SpectralLinear]:
    """Replace the chosen layers, and list their factors among the model's matrices."""
    paths = [name.removesuffix(".weight") for name in model.matrices if name.endswith(".weight")]
    globs = [pattern.removesuffix(".weight") for pattern in config.layers]
    hidden = [path for path in paths if model.role(f"{path}.weight") == "hidden"]
    if "head" in globs and "head" not in paths and hasattr(model.module, "head"):
        paths.append("head")  # so that a tied head is refused for what it is
    if not (chosen := select(paths, globs, "sct.layers") if globs else hidden):
        raise InputError("The model has no hidden matrix. Name layers in sct.layers.")
    layers = {path: SpectralLinear(_dense(model, path, config.rank), config) for path in chosen}
    for path, layer in layers.items():
        model.module.set_submodule(path, layer)
        info = model.matrices[f"{path}.weight"]
        factors = (f"{path}.V", f"{path}.s", f"{path}.U")
        model.matrices[f"{path}.weight"] = attrs.evolve(info, factors=factors)
        for side in "UV":
            model.matrices[f"{path}.{side}"] = MatrixInfo(
                "factor", f"{info.type}.{side}", info.block
            )
    own = {f"{path}.{n}": p for path, layer in layers.items() for n, p in layer.named_parameters()}
    for name in select(own, config.freeze, "sct.freeze"):
        own[name].requires_grad_(False)
    return layers


def _dense(model: Model, path: str, rank: int) -> nn.Linear:
    layer = model.module.get_submodule(path)
    if not isinstance(layer, nn.Linear):
        raise InputError(f"sct.layers: {path} is {type(layer).__name__}, not a linear layer.")
    everything = model.module.named_parameters(remove_duplicate=False)
    if twins := [n for n, p in everything if p is layer.weight and n != f"{path}.weight"]:
        raise InputError(f"sct.layers: {path} is tied to {twins[0]}. Untie it first.")
    if rank > min(layer.weight.shape):
        shape = " x ".join(map(str, layer.weight.shape))
        raise InputError(f"sct.rank is {rank}, and {path} is only {shape}. Lower the rank.")
    return layer
