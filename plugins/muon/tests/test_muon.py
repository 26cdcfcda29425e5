import importlib
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rgcore
from rgcore.kernels import newton_schulz

MUON = [(3.4445, -4.7750, 2.0315)] * 8
POLAR_EXPRESS = [
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
] + [(15 / 8, -5 / 4, 3 / 8)] * 3


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def build(shapes, **options):
    module = nn.ParameterDict({f"w{i}": gaussian(*shape, seed=i) for i, shape in enumerate(shapes)})
    model = rgcore.Model(module, {name: rgcore.MatrixInfo("hidden") for name in module})
    return list(module.values()), rgcore.choose("optimizer", {"use": "muon"} | options).build(model)


def plain_iteration(direction, steps):
    is_tall = direction.shape[0] > direction.shape[1]
    x = (direction.T if is_tall else direction) / direction.norm()
    for a, b, c in steps:
        g = x @ x.T
        x = a * x + (b * g + c * g @ g) @ x
    return x.T if is_tall else x


def plain_step(weight, gradient, momentum, plus, steps):
    momentum.mul_(0.95).add_(0.05 * gradient)
    direction = (momentum if plus else 0.05 * gradient + 0.95 * momentum).flatten(1)
    rows, columns = direction.shape
    x = plain_iteration(direction, steps[: 8 if plus else 5])
    if plus:
        x = x / x.norm(dim=0, keepdim=True)
        x = x / x.norm(dim=1, keepdim=True)
    scale = math.sqrt(max(1, rows / columns))
    return (1 - 0.02 * 0.01) * weight - 0.02 * scale * x.reshape(weight.shape)


@pytest.mark.parametrize("use", ["muon", "muon-plus"])
@pytest.mark.parametrize(
    ("threads", "second", "coefficients"),
    [
        (1, (520, 300), "muon"),
        (2, (400, 270), "muon"),
        (1, (600, 260), "muon"),  # long enough for stretches on the Gram matrix
        (2, (260, 600), "polar-express"),
    ],
)
def test_equals_the_plain_formula(use, threads, second, coefficients, torch_threads):
    torch_threads(threads)
    shapes = [(300, 520), second, (24, 24), (24, 24), (32, 16, 3), (16, 8, 3, 3)]
    parameters, optimizer = build(shapes, use=use, coefficients=coefficients)
    steps, plus = MUON if coefficients == "muon" else POLAR_EXPRESS, use == "muon-plus"
    expected = [p.detach().double() for p in parameters]
    momenta = list(map(torch.zeros_like, expected))
    for step in range(3):
        for i, p in enumerate(parameters):
            p.grad = gaussian(*p.shape, seed=10 * step + i + 10)
            expected[i] = plain_step(expected[i], p.grad.double(), momenta[i], plus, steps)
        optimizer.step()
    torch.testing.assert_close(
        [p.detach().double() for p in parameters], expected, rtol=0, atol=5e-6
    )


def updates(gradients, **options):
    """The orthogonalised gradients, from one step on weights of zero."""
    parameters, optimizer = build([g.shape for g in gradients], lr=1.0, momentum=0.0, **options)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.detach().zero_()
        parameter.grad = gradient
    optimizer.step()
    return [-p.detach() / math.sqrt(max(1, p.shape[0] / p.shape[1])) for p in parameters]


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [
        ({}, 0.47, 1.20),
        ({"coefficients": "polar-express"}, 0.85, 1.12),
        ({"coefficients": "polar-express", "iterations": 8}, 1, 1),
    ],
)
def test_where_singular_values_from_a_thousandth_to_one_end(options, lowest, highest):
    values = torch.logspace(-3, -0.16, 300)
    gradients = [torch.diag(torch.stack([value, (1 - value**2).sqrt()])) for value in values]
    ends = torch.stack(updates(gradients, **options)).diagonal(0, 1, 2)
    assert [ends.min().item(), ends.max().item()] == pytest.approx([lowest, highest], abs=0.007)


class SixteenBitHardware(TorchDispatchMode):
    """Products as such hardware makes them: summed in float32, and rounded once."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and args[0].dtype.itemsize == 2:
            kwargs = dict(kwargs or {})
            out = kwargs.pop("out", None)
            result = func.overloadpacket(*(x.float() for x in args), **kwargs).to(args[0].dtype)
            return result if out is None else out.copy_(result)
        return func(*args, **kwargs or {})


def plugin_module(name):
    """The package's name depends on how it was installed."""
    package = type(rgcore.choose("optimizer", "muon").config).__module__
    return importlib.import_module(f"{package}.{name}")


@pytest.fixture
def products_in(monkeypatch, torch_threads):
    """Takes the route of the hardware whose products are in a given dtype."""
    torch_threads(1)
    module = plugin_module("optimizer")
    with SixteenBitHardware():
        yield lambda dtype: monkeypatch.setattr(module, "product_dtype", lambda *_: dtype)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 0.006), (torch.bfloat16, 0.025)])
def test_panels_and_stretches_on_torchs_own_kernels(dtype, error, monkeypatch, torch_threads):
    torch_threads(1)
    monkeypatch.setattr(plugin_module("optimizer"), "product_dtype", lambda *_: dtype)
    monkeypatch.setattr("rgcore.kernels.symmetric_products.CPU_PANEL", 16)
    monkeypatch.setattr("rgcore.kernels.orthogonalize.MIN_STRETCH_ROWS", 32)
    shapes = [(33, 90), (40, 100), (40, 100), (100, 40), (100, 40), (90, 33), (48, 48)]
    gradients = [gaussian(*shape, seed=index) for index, shape in enumerate(shapes)]
    for gradient, ours in zip(gradients, updates(gradients, precision="bfloat16"), strict=True):
        exact = plain_iteration(gradient.double(), MUON[:5])
        assert (ours - exact).norm() < error * exact.norm()


def hard_gradient(kind, rows=256, columns=520):
    noise = gaussian(rows, columns)
    if kind == "low rank":
        return gaussian(rows, 8, seed=1) @ noise[:8]
    if kind == "ill-conditioned":
        return torch.linalg.qr(gaussian(rows, rows, seed=1)).Q * torch.logspace(0, -4, rows) @ noise
    if kind == "few live inputs":
        return noise * (torch.arange(columns) < 20)
    if kind == "few alike rows":
        return torch.cat([noise[4] + 0.1 * noise[:4], 1e-4 * noise[4:]])
    return noise.T if kind == "tall" else noise


@pytest.mark.parametrize("coefficients", ["muon", "polar-express"])
@pytest.mark.parametrize(
    "kind", ["noise", "tall", "low rank", "ill-conditioned", "few live inputs", "few alike rows"]
)
def test_bfloat16_is_no_worse_than_torchs(kind, coefficients, products_in):
    gradient = hard_gradient(kind)
    steps = (MUON if coefficients == "muon" else POLAR_EXPRESS)[:5]
    exact = plain_iteration(gradient.double(), steps)
    theirs = (gradient if kind != "tall" else gradient.T).bfloat16()
    theirs = theirs / theirs.norm()
    for a, b, c in steps:  # as torch.optim.Muon, which has no option for Polar Express
        g = theirs @ theirs.T
        theirs = torch.addmm(theirs, torch.addmm(g, g, g, beta=b, alpha=c), theirs, beta=a)
    allowed = ((theirs.T if kind == "tall" else theirs) - exact).norm()
    # Products in bfloat16 are torch's own arithmetic, so chance decides which is nearer.
    for dtype, share in {torch.float32: 0.8, torch.float16: 0.9, torch.bfloat16: 1.25}.items():
        products_in(dtype)
        (ours,) = updates([gradient], precision="bfloat16", coefficients=coefficients)
        assert (ours - exact).norm() < share * allowed, dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_bfloat16_agrees_with_torch_optim_muon(dtype, products_in, monkeypatch):
    products_in(dtype)
    shapes = [(520, 256), (520, 256), (16, 40), (16, 40), (24, 24)]
    ours, optimizer = build(shapes, precision="bfloat16")
    monkeypatch.setattr(plugin_module("optimizer"), "SMALL", 2**20)  # stacks them, as a GPU does
    start = [p.detach().clone() for p in ours]
    theirs = [nn.Parameter(p.clone()) for p in start]
    reference = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.01)
    for step in range(2):
        for index, (p, twin) in enumerate(zip(ours, theirs, strict=True)):
            p.grad = twin.grad = gaussian(*p.shape, seed=10 * step + index + 10)
        optimizer.step()
        reference.step()
    for p, twin, first in zip(ours, theirs, start, strict=True):
        assert (p - twin).norm() < 0.03 * (twin - first).norm()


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


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_no_value_is_read_back_from_a_device(precision):
    with torch.device("meta"):  # whose tensors have none to read
        module = nn.Linear(512, 2048, bias=False)
    model = rgcore.Model(module, {"weight": rgcore.MatrixInfo("hidden")})
    optimizer = rgcore.choose("optimizer", {"use": "muon-plus", "precision": precision}).build(
        model
    )
    module.weight.grad = torch.empty_like(module.weight)
    optimizer.step()
    assert optimizer.state[module.weight]["momentum_buffer"].is_meta


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_products_take_any_scale(dtype, products_in):
    products_in(dtype)
    gradients = [gaussian(8, 12) * scale for scale in (1, 2.0**-100, 2.0**100, 0)]
    usual, tiny, huge, zero = updates(gradients, precision="bfloat16")
    assert usual.any() and tiny.equal(usual) and huge.equal(usual) and not zero.any()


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


@pytest.mark.parametrize("shape", [(12, 48), (48, 12), (8, 3, 3, 3)])
@pytest.mark.parametrize("use", ["muon", "muon-plus"])
def test_rms_matching(use, shape):
    # With this many of these iterations the update is orthogonal, so its size is exact.
    options = {"coefficients": "polar-express", "iterations": 9, "weight_decay": 0.0}
    (weight,), optimizer = build([shape], use=use, lr=0.5, match_rms=0.2, **options)
    start = weight.detach().clone()
    weight.grad = gaussian(*shape, seed=7)
    optimizer.step()
    update = (start - weight.detach()).flatten(1) / 0.5
    assert update.square().mean().sqrt() == pytest.approx(0.2, rel=1e-4)
    if use == "muon":
        u, _, vt = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
        expected = 0.2 * math.sqrt(max(update.shape)) * u @ vt
        torch.testing.assert_close(update, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_the_public_iteration(dtype, error):
    stack = gaussian(2, 30, 12, dtype=dtype).requires_grad_()
    untouched = stack.detach().clone()
    for name, steps in (("muon", MUON[:5]), ("polar-express", POLAR_EXPRESS[:5])):
        expected = torch.stack([plain_iteration(matrix, steps) for matrix in untouched])
        result = newton_schulz(stack, coefficients=name)
        torch.testing.assert_close(result, expected, rtol=0, atol=error)
    assert stack.equal(untouched)
    with pytest.raises(ValueError, match="rows, columns"):
        newton_schulz(stack[0, 0])
