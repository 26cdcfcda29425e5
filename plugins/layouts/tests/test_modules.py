"""torch's own layers, live and as state dicts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
CHANGES = {
    "weight norm": parametrizations.weight_norm,
    "weight norm by kernel position": lambda layer: parametrizations.weight_norm(layer, dim=2),
    "old weight norm": nn.utils.weight_norm,
    "old weight norm of the whole": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_computed_weight_is_the_one_that_the_layer_applies(rows, change, kind):
    name = "conv" if kind is nn.Conv1d else "deconv"
    model = nn.ModuleDict({name: CHANGES[change](kind(6, 6, 4))})
    layer, basis = model[name], torch.eye(24).reshape(24, 6, 4)
    with torch.no_grad():
        for _ in range(5):
            layer(basis)
        for parameter in layer.parameters():
            parameter.mul_(1 + torch.rand_like(parameter) / 9)
    before = copy.deepcopy(model.state_dict())
    found = [rows(model), rows(before)]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(each.training for each in model.modules())
    layer.eval()
    if kind is nn.Conv1d:
        applied = (layer(basis)[..., 0] - layer.bias).T.reshape(6, 6, 4)
    else:
        applied = (layer(torch.eye(6)[..., None]) - layer.bias[:, None]).transpose(0, 1)
    for each in found:
        each.are({f"{name}.weight": applied})


class Symmetric(nn.Module):
    def forward(self, x):
        return x.triu() + x.triu(1).T


def test_any_parametrization_is_read_live_and_skipped_in_a_file(rows):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 5, bias=False))
    parametrize.register_parametrization(model[0], "weight", Symmetric())
    rows(model).are({f"{at}.weight": model[at](torch.eye(8)).T for at in range(2)})
    found = rows(model.state_dict()).are({"1.weight": model[1].weight})
    assert "live module" in found.skipped["0.parametrizations.weight.original"]


def test_a_live_layer_tells_by_its_class(rows):
    model = nn.ModuleDict(
        {
            "up": nn.Conv2d(4, 6, 2, bias=False),
            "conv": nn.ConvTranspose1d(4, 6, 3, groups=2, bias=False),
            "both": nn.Bilinear(3, 3, 5),
            "scale": nn.LayerNorm((4, 6), bias=False),
        }
    )
    model.register_buffer("queue", torch.randn(5, 7))
    responses = model["conv"](torch.eye(4)[..., None]).transpose(0, 1)  # [out, in, position]
    grouped = torch.cat([responses[:3, :2], responses[3:, 2:]])
    found = rows(model).are({"up.weight": model["up"].weight, "conv.weight": grouped})
    assert found.skipped.keys() == {"both.weight", "both.bias", "scale.weight", "queue"}


def test_multihead_attention_is_split_as_torch_cuts_it(rows):
    layer, basis = nn.MultiheadAttention(8, 2, bias=False), torch.eye(8)
    parts = nn.functional._in_projection_packed(basis, basis, basis, layer.in_proj_weight)
    right = {f"in_proj_weight.{key}": x.T for key, x in zip("qkv", parts, strict=True)}
    rows(layer, split=True).are(right | {"out_proj.weight": layer.out_proj.weight})


@pytest.mark.filterwarnings("ignore")
def test_a_layer_with_hidden_packed_weights_is_listed(rows):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 5))
    model = torch.ao.quantization.quantize_dynamic(model, {"0"})
    found = rows(model).are({"1.weight": model[1].weight})
    assert "packed weights" in found.skipped["0._packed_params"]


def test_a_random_parametrization_gives_one_matrix_whatever_the_callers_seed(rows):
    class Noisy(nn.Module):
        def forward(self, weight):
            return weight + torch.randn_like(weight)

    layer = nn.utils.parametrize.register_parametrization(nn.Linear(8, 12), "weight", Noisy())
    first = rows(layer).values("weight")
    torch.manual_seed(1)
    assert torch.equal(rows(layer).values("weight"), first)
