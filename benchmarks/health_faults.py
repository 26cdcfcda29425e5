"""Faults to put into a training job. Each acts on the parameters or the module that it names.

A fault is called before every step from its onset on, with the number of steps since the onset.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Scene(NamedTuple):
    """What a fault can reach."""

    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    where: str  # a module's name, or "" for the whole model
    age: int

    @property
    def module(self) -> nn.Module:
        return self.model.get_submodule(self.where)

    def matrices(self) -> list[Tensor]:
        return [each for each in self.module.parameters() if each.ndim > 1 and each.requires_grad]


def nan_weight(scene: Scene) -> None:
    """One entry turns into NaN, as after a fault of the hardware."""
    if scene.age == 0:
        scene.matrices()[0].view(-1)[0] = math.nan


def overflow(scene: Scene) -> None:
    """The layer's output overflows, as it may in float16."""
    if scene.age == 0:
        scene.module.register_forward_hook(lambda _, __, output: (1e7 * output).half().float())


def left_out(scene: Scene) -> None:
    """The optimizer does not hold the layer, as when it was made before the layer was."""
    missing = set(scene.module.parameters())
    for optimizer in scene.optimizers:
        for group in optimizer.param_groups:
            group["params"] = [each for each in group["params"] if each not in missing]


def detached(scene: Scene) -> None:
    """A stray detach() cuts the layer off from the loss."""
    if scene.age == 0:
        scene.module.register_forward_hook(lambda _, __, output: output.detach())


def zeroed(scene: Scene) -> None:
    """Both factors of an adapter are zero, so that neither ever gets a gradient."""
    if scene.age == 0:
        for matrix in scene.matrices():
            matrix.zero_()


def killed_units(scene: Scene) -> None:
    """Four in five of the layer's ReLUs are pushed below zero for every input."""
    if scene.age == 0:
        bias = scene.module.bias
        bias[: 4 * len(bias) // 5] = -30.0


def growth(scene: Scene) -> None:
    """The matrices grow by 3% a step, as under a weight decay with the wrong sign."""
    if scene.age < 100:
        for matrix in scene.matrices():
            matrix.mul_(1.03)


def own_rate(scene: Scene) -> None:
    """The layer is in a group whose rate is a hundred times the others'."""
    if scene.age > 0:
        return
    [matrix] = scene.matrices()
    for optimizer in scene.optimizers:
        group = optimizer.param_groups[0]
        others = [each for each in group["params"] if each is not matrix]
        if len(others) < len(group["params"]):
            group["params"] = others
            optimizer.add_param_group(group | {"params": [matrix], "peak": 100 * group["peak"]})


def rank_collapse(scene: Scene) -> None:
    """All but the matrix's top direction shrink by 5% a step."""
    [matrix] = scene.matrices()
    flat = matrix.view(len(matrix), -1)
    top = flat.new_ones(flat.shape[1])
    for _ in range(20):
        top = nn.functional.normalize(flat.T @ (flat @ top), dim=0)
    flat.lerp_(torch.outer(flat @ top, top), 0.05)


def sharp_attention(scene: Scene) -> None:
    """The queries and the keys of one attention layer grow by 2% a step."""
    if scene.age >= 120:
        return
    for name, matrix in scene.module.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight", "query.weight", "key.weight")):
            matrix.mul_(1.02)
        elif name.endswith("c_attn.weight"):
            matrix[:, : 2 * len(matrix)].mul_(1.02)


def rate_jump(scene: Scene) -> None:
    """The rate becomes fifty times as high, as after a restart with the wrong schedule."""
    if scene.age == 0:
        for optimizer in scene.optimizers:
            for group in optimizer.param_groups:
                group["peak"] *= 50


def bad_data(scene: Scene) -> None:
    """For fifteen steps the inputs are shuffled noise, as from a corrupt shard."""

    def corrupt(module: nn.Module, arguments: tuple) -> tuple:
        inputs = arguments[0]
        noise = inputs.flatten()[torch.randperm(inputs.numel())].view(inputs.shape)
        return (noise,) if module.training else arguments

    if scene.age == 0:
        scene.model.corruption = scene.model.register_forward_pre_hook(corrupt)
    elif scene.age == 15:
        scene.model.corruption.remove()
