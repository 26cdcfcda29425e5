"""The factored layer, and the code that puts it in a dense layer's place."""

import attrs
import torch
from torch import Tensor, nn

from rgcore import InputError, MatrixInfo, Model, select
from rgcore.kernels import linear

from . import Sct
from .qr import householder
from .quantize import straight_through


class SpectralLinear(nn.Module):
    """A linear layer whose weight, V diag(s) U^T, is stored only as its factors.

    U is [in, rank], s is [rank] and V is [out, rank].
    """

    def __init__(self, dense: nn.Linear, config: Sct) -> None:
        super().__init__()
        self.quantize = config.quantize
        self.dead_zone = config.dead_zone

        if config.init == "dense":
            u, s, v = _truncated_svd(dense.weight, config.rank)
        else:
            u, s, v = _random_factors(dense.weight, config.rank)
        self.U = _parameter_like(dense.weight, u)
        self.s = _parameter_like(dense.weight, s)
        self.V = _parameter_like(dense.weight, v)
        self.bias = dense.bias

    def last_product(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The two operands of the layer's last product, which lets a head use rg's fast loss."""
        u = straight_through(self.U, self.quantize, self.dead_zone)
        v = straight_through(self.V, self.quantize, self.dead_zone)
        return linear(x, u.T) * self.s, v

    def forward(self, x: Tensor) -> Tensor:
        hidden, v = self.last_product(x)
        return linear(hidden, v, self.bias)


def _truncated_svd(weight: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V of the nearest matrix of that rank."""
    left, sigma, right = torch.linalg.svd(weight.detach().double(), full_matrices=False)
    return right[:rank].T, sigma[:rank], left[:, :rank]


def _random_factors(weight: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random orthonormal U and V, with s = 1."""
    outputs, inputs = weight.shape
    # The order of the draws is part of a seeded run's result.
    v = householder(torch.randn(1, outputs, rank))[0]
    u = householder(torch.randn(1, inputs, rank))[0]
    return u, torch.ones(rank), v


def _parameter_like(weight: Tensor, values: Tensor) -> nn.Parameter:
    """A parameter of the weight's type, which is frozen if the weight is."""
    return nn.Parameter(values.to(weight.dtype).contiguous(), weight.requires_grad)


def factorise(config: Sct, model: Model) -> dict[str, SpectralLinear]:
    """Replace the chosen layers by factored ones, and return those by path."""
    layers = {}
    for path in _chosen_paths(config, model):
        layers[path] = SpectralLinear(_dense_layer(model, path, config.rank), config)

    for path, layer in layers.items():
        model.module.set_submodule(path, layer)
        _list_factors(model, path)

    parameters: dict[str, nn.Parameter] = {}
    for path, layer in layers.items():
        parameters.update(layer.named_parameters(prefix=path))
    for name in select(parameters, config.freeze, "sct.freeze"):
        parameters[name].requires_grad_(False)
    return layers


def _chosen_paths(config: Sct, model: Model) -> list[str]:
    """The paths of the layers that `sct.layers` names, or else of all hidden layers."""
    paths = [name.removesuffix(".weight") for name in model.matrices if name.endswith(".weight")]
    patterns = [pattern.removesuffix(".weight") for pattern in config.layers]
    # A tied head is listed only as the embedding. It should be refused as tied, not as unknown.
    if "head" in patterns and "head" not in paths and hasattr(model.module, "head"):
        paths.append("head")

    if patterns:
        chosen = select(paths, patterns, "sct.layers")
    else:
        chosen = [path for path in paths if model.role(f"{path}.weight") == "hidden"]
    if not chosen:
        raise InputError("The model has no hidden matrix. Name layers in sct.layers.")
    return chosen


def _dense_layer(model: Model, path: str, rank: int) -> nn.Linear:
    """The layer at `path`. One that cannot be factored at this rank is refused."""
    layer = model.module.get_submodule(path)
    if not isinstance(layer, nn.Linear):
        raise InputError(f"sct.layers: {path} is {type(layer).__name__}, not a linear layer.")

    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        if parameter is layer.weight and name != f"{path}.weight":
            raise InputError(f"sct.layers: {path} is tied to {name}. Untie it first.")

    rows, columns = layer.weight.shape
    if rank > min(rows, columns):
        raise InputError(
            f"sct.rank is {rank}, and {path} is only {rows} x {columns}. Lower the rank."
        )
    return layer


def _list_factors(model: Model, path: str) -> None:
    """Say that the layer's matrix is now a product, and list U and V as matrices of their own."""
    info = model.matrices[f"{path}.weight"]
    factors = (f"{path}.V", f"{path}.s", f"{path}.U")
    model.matrices[f"{path}.weight"] = attrs.evolve(info, factors=factors)
    for side in ("U", "V"):
        model.matrices[f"{path}.{side}"] = MatrixInfo("factor", f"{info.type}.{side}", info.block)
