import math

import pytest
import torch
from torch import nn

import rgcore


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def build(shapes, **options):
    module = nn.ParameterDict({f"w{i}": gaussian(*shape, seed=i) for i, shape in enumerate(shapes)})
    model = rgcore.Model(module, {name: rgcore.MatrixInfo("hidden") for name in module})
    return list(module.values()), rgcore.choose("optimizer", {"use": "muon"} | options).build(model)


def plain_step(weight, gradient, momentum, plus):
    momentum.mul_(0.95).add_(0.05 * gradient)
    direction = (momentum if plus else 0.05 * gradient + 0.95 * momentum).flatten(1)
    rows, columns = direction.shape
    x = (direction.T if rows > columns else direction) / direction.norm()
    for _ in range(8 if plus else 5):
        g = x @ x.T
        x = 3.4445 * x + (-4.7750 * g + 2.0315 * g @ g) @ x
    x = x.T if rows > columns else x
    if plus:
        x = x / x.norm(dim=0, keepdim=True)
        x = x / x.norm(dim=1, keepdim=True)
    scale = math.sqrt(max(1, rows / columns))
    return (1 - 0.02 * 0.01) * weight - 0.02 * scale * x.reshape(weight.shape)


@pytest.mark.parametrize("use", ["muon", "muon-plus"])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("second", [(520, 300), (400, 270)])  # as dear as the first, or cheaper
def test_equals_the_plain_formula(use, threads, second, torch_threads):
    torch_threads(threads)
    shapes = [(300, 520), second, (24, 24), (24, 24), (32, 16, 3), (16, 8, 3, 3)]
    parameters, optimizer = build(shapes, use=use)
    expected = [p.detach().double() for p in parameters]
    momenta = list(map(torch.zeros_like, expected))
    for step in range(3):
        for i, p in enumerate(parameters):
            p.grad = gaussian(*p.shape, seed=10 * step + i + 10)
            expected[i] = plain_step(expected[i], p.grad.double(), momenta[i], use == "muon-plus")
        optimizer.step()
    torch.testing.assert_close(
        [p.detach().double() for p in parameters], expected, rtol=0, atol=5e-6
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_lopsided_gradient_gives_an_even_update(precision):
    (weight,), optimizer = build([(2, 2)], weight_decay=0, precision=precision)
    before, weight.grad = weight.detach().clone(), torch.diag(torch.tensor([10.0, 1.0]))
    optimizer.step()
    assert all(0.65 < x < 1.25 for x in torch.linalg.svdvals((before - weight.detach()) / 0.02))


@pytest.mark.parametrize("use", ["muon", "muon-plus"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_gradients_scale_has_no_say(use, precision):
    def weights(*scales):  # the first two matrices share a stack
        parameters, optimizer = build([(8, 12), (8, 12), (12, 6)], use=use, precision=precision)
        for step in range(2):
            for p, scale in zip(parameters, scales, strict=True):
                p.grad = gaussian(*p.shape, seed=step + 10) * scale
            optimizer.step()
        return parameters

    usual = weights(1, 1, 1)
    for power in range(-100, 101, 10):  # 1e-30 to 1e30
        scaled = weights(2.0**power, 2.0**-power, 2.0**power)
        torch.testing.assert_close(scaled, usual, rtol=0, atol=0)
    if precision == "float32":
        torch.testing.assert_close(weights(1e-30, 1e30, 1e-8), usual, rtol=0, atol=1e-6)


def test_no_value_is_read_back_from_a_device():
    with torch.device("meta"):  # whose tensors have none to read
        module = nn.Linear(4, 6, bias=False)
    model = rgcore.Model(module, {"weight": rgcore.MatrixInfo("hidden")})
    optimizer = rgcore.choose("optimizer", "muon-plus").build(model)
    module.weight.grad = torch.empty_like(module.weight)
    optimizer.step()
    assert optimizer.state[module.weight]["momentum_buffer"].is_meta


@pytest.mark.parametrize("use", ["muon", "muon-plus"])
def test_a_zero_gradient_only_decays(use):
    (weight,), optimizer = build([(4, 6)], use=use)
    before, weight.grad = weight.detach().clone(), torch.zeros(4, 6)
    optimizer.step()
    assert weight.equal(before * (1 - 0.02 * 0.01))


def test_routing_by_glob():
    _, optimizer = build([(4, 4)] * 3, to_muon_plus=["w1"], to_adamw=["w2"])
    assert [group["name"] for group in optimizer.param_groups] == ["muon", "muon-plus", "adamw"]
    with pytest.raises(rgcore.InputError, match="both"):
        build([(4, 4)], to_muon_plus=["*"], to_adamw=["w0"])
