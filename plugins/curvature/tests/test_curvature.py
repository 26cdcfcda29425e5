"""The solver and the products, on losses whose curvature is known."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rgcore
import rgcore.testing


def inspect(model, probe, use="hessian", **options):
    spectrum = {"use": use, "scope": "model", **options}
    return rgcore.inspect(model, probe=probe, spectra=[spectrum], nulls=[], metrics=[])


def of_quadratic(eigenvalues, **options):
    """The run of a loss whose Hessian is the diagonal matrix of these."""
    model = nn.Linear(len(eigenvalues) // 10, 10, bias=False)
    diagonal = torch.as_tensor(eigenvalues, dtype=torch.float32).view(10, -1)
    return inspect(model, lambda: (diagonal * model.weight**2).sum() / 2, **options)


def top(run, spectrum="hessian"):
    return run.spectrum("(all)", spectrum)[::-1]


def module_of(name):
    """One of the plugin's modules, whichever package it is installed as."""
    spectrum = rgcore.choose("spectrum", "hessian").build()
    return sys.modules[f"{type(spectrum).__module__.rpartition('.')[0]}.{name}"]


@pytest.mark.slow
def test_keeps_the_contract():
    options = {"use": "preconditioned-gauss-newton", "scope": "model", "top": 3}
    rgcore.testing.check("spectrum", options)


SPECTRA = {
    "power law": np.append(1 / np.arange(1, 2000), -0.2),
    "a negative value is the largest": np.append(np.linspace(0, 1, 199), -5),
    "each value four times": np.append(np.repeat(1 / np.arange(1, 250), 4), [-0.1] * 4),
    "each value twice": np.append(np.repeat(np.arange(1, 1000) ** -0.3, 2), [-0.2] * 2),
    "the top twelve times": np.concatenate([[2] * 12, np.linspace(0, 1, 487), [-1]]),
    "a close pair": np.append([1.003], np.append(1 / np.arange(1, 499), -0.1)),
    "tiny": 1e-12 * np.append(1 / np.arange(1, 200), -0.2),
    "fewer than the basis": np.linspace(-1, 2, 20),
}


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("restarts", [False, True])
def test_finds_both_ends_and_the_trace(name, restarts, monkeypatch):
    if restarts:
        monkeypatch.setattr(module_of("lanczos"), "BASIS_BYTES", 0)
    eigenvalues = np.sort(SPECTRA[name])[::-1].copy()
    run = of_quadratic(eigenvalues, max_products=3000)
    row = run.fits.iloc[0]
    np.testing.assert_allclose(top(run), eigenvalues[:10], rtol=1e-3)
    assert row.least_eigenvalue == pytest.approx(eigenvalues[-1], rel=1e-2, abs=0)
    assert abs(row.trace - eigenvalues.sum()) <= 4 * row.trace_error + 1e-3 * eigenvalues[0]
    assert row.sharpness == top(run)[0]
    assert (row.status, row.unconverged) == ("few-values", 0)


class Dense:
    """A matrix with these eigenvalues and random eigenvectors."""

    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, eigenvalues):
        self.size = len(eigenvalues)
        basis, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(self.size, self.size)))
        self.entries = torch.from_numpy(basis * eigenvalues @ basis.T).float()

    def multiply(self, vector, out):
        torch.mv(self.entries, vector, out=out)


@pytest.mark.parametrize(
    ("count", "place", "gap", "searches"),
    [(1, 0, 0.002, 200), (10, 8, 0, 20)],
    ids=["a close pair at the top", "only a lower value repeats"],
)
def test_no_start_passes_over_a_value(count, place, gap, searches):
    eigenvalues = np.arange(1, 201) ** -0.5
    eigenvalues[place + 1] = eigenvalues[place] * (1 - gap)
    matrix = Dense(eigenvalues)
    lanczos = module_of("lanczos").Lanczos
    for seed in range(searches):
        solver = lanczos(matrix, count, 1e-3, 300, np.random.default_rng(seed))
        ends = solver.ends(with_least=False, is_semidefinite=False)
        np.testing.assert_allclose(ends.top, eigenvalues[:count], rtol=1e-3)


def test_a_slow_least_value_does_not_cost_the_top_values():
    eigenvalues = 1 / np.arange(1, 1001)
    run = of_quadratic(eigenvalues, max_products=40)
    assert run.fits.unconverged.iloc[0] == 1
    np.testing.assert_allclose(top(run), eigenvalues[:10], rtol=1e-3)


def test_a_low_rank_gives_only_its_own_values():
    np.testing.assert_allclose(top(of_quadratic([3, 2, 2] + [0] * 97)), [3, 2, 2], rtol=1e-4)


def test_values_that_rounding_would_spoil_are_left_out():
    run = of_quadratic([1e6, 1e3, 3e2, *np.linspace(0, 50, 97)])
    np.testing.assert_allclose(top(run), [1e6, 1e3, 3e2], rtol=1e-3)
    assert run.fits.resolution.iloc[0] == pytest.approx(1e6 * 2**-23 / 1e-3, rel=1e-3)


def test_a_value_that_has_not_converged_says_so():
    row = of_quadratic(np.append(9, np.linspace(-1, 1, 999)), max_products=12).fits.iloc[0]
    assert (row.status, row.unconverged) == ("unconverged", 10)
    assert "only 1 of the top 10" in row.reason
    assert row.sharpness == pytest.approx(9, rel=1e-3)
    assert "least_eigenvalue" not in row


def test_enough_values_are_fitted_and_meet_no_null():
    row = of_quadratic(1 / np.arange(1, 301), top=80, least=False).summary.iloc[0]
    assert row.status == "ok"
    assert row.alpha_median == pytest.approx(2, abs=0.1)
    assert row.verdict == "inconclusive"


LOSSES = {
    "cross-entropy": functional.cross_entropy,
    "log-softmax": lambda logits, y: functional.nll_loss(logits.log_softmax(1), y),
    "by hand": lambda logits, y: (logits.logsumexp(1) - logits[range(len(y)), y]).mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_gauss_newton_equals_its_formula_in_parts_that_are_not_kept(loss, monkeypatch):
    monkeypatch.setattr(module_of("products"), "KEPT_BYTES", module_of("products").PART_BYTES)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
    inputs = torch.randn(12, 5)
    labels = torch.arange(12) % 3
    parts = [
        lambda rows=rows: LOSSES[loss](model(inputs[rows]), labels[rows])
        for rows in torch.arange(12).split(4)
    ]

    def logits(weights):
        return torch.func.functional_call(model, weights, inputs)

    pieces = torch.func.jacrev(logits)(dict(model.named_parameters())).values()
    jacobian = torch.cat([piece.flatten(2) for piece in pieces], 2)
    shares = model(inputs).softmax(1)
    middle = torch.diag_embed(shares) - shares[:, :, None] * shares[:, None]
    dense = torch.einsum("nap,nab,nbq->pq", jacobian, middle, jacobian).detach() / 12

    run = inspect(model, parts, "gauss-newton")
    expected = torch.linalg.eigvalsh(dense).flip(0)[:10]
    np.testing.assert_allclose(top(run, "gauss-newton"), expected, rtol=1e-3)
    assert run.fits.least_eigenvalue.iloc[0] == 0


INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 4


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def loss_of(logits):
    return functional.cross_entropy(logits, LABELS)


def test_reentrant_checkpointing_hides_no_layer():
    def probe():
        inputs = INPUTS.clone().requires_grad_()
        return loss_of(model[2](checkpoint(model[:2], inputs, use_reentrant=True)))

    model = perceptron()
    expected = top(inspect(model, lambda: loss_of(model(INPUTS))))
    np.testing.assert_allclose(top(inspect(model, probe)), expected, rtol=1e-3)
    assert "Checkpoint" in checkpoint(model, model(INPUTS), use_reentrant=True).grad_fn.name()


def test_a_16_bit_model_takes_its_16_bit_batch():
    narrow = perceptron().bfloat16()
    wide = perceptron().bfloat16().float()
    batch = INPUTS.bfloat16()
    run = inspect(narrow, lambda: loss_of(narrow(batch)))
    expected = top(inspect(wide, lambda: loss_of(wide(batch.float()))))
    np.testing.assert_allclose(top(run), expected, rtol=1e-3)
    assert narrow(batch).dtype == torch.bfloat16


@pytest.mark.parametrize("use", ["hessian", "gauss-newton"])
@pytest.mark.parametrize("wrap", [None, torch.autograd.function.once_differentiable, torch.no_grad])
def test_a_custom_operation_gives_right_values_or_none(use, wrap):
    def slope(context, gradient):
        return gradient * (1 - context.saved_tensors[0].tanh() ** 2)

    class Fused(torch.autograd.Function):
        backward = staticmethod(wrap(slope) if wrap else slope)

        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.tanh()

    model = perceptron()
    run = inspect(model, lambda: loss_of(model[2](Fused.apply(model[0](INPUTS)))), use)
    if wrap:
        assert run.fits.status.iloc[0] == "error"
        assert "Fused has no second derivative" in run.fits.reason.iloc[0]
    else:
        expected = top(inspect(model, lambda: loss_of(model(INPUTS)), use), use)
        np.testing.assert_allclose(top(run, use), expected, rtol=1e-3)


def test_gauss_newton_counts_each_term_of_the_loss_once():
    def run_of(loss):
        return inspect(model, lambda: loss(model(INPUTS)), "gauss-newton")

    model = perceptron()
    plain = run_of(lambda out: loss_of(out) + out.square().mean())
    viewed = run_of(lambda out: loss_of(out.view(-1, 4)) + out.square().mean())
    np.testing.assert_allclose(top(viewed, "gauss-newton"), top(plain, "gauss-newton"), rtol=1e-3)

    nested = run_of(lambda out: loss_of(out) + loss_of(out / 2))
    assert "computed from another" in nested.fits.reason.iloc[0]
    cloned = run_of(lambda out: loss_of(out.clone()) + loss_of(out.clone()))
    single = run_of(loss_of).fits.sharpness.iloc[0]
    assert cloned.fits.sharpness.iloc[0] == pytest.approx(2 * single, rel=1e-3)

    concave = run_of(lambda out: -loss_of(out))
    assert concave.fits.least_eigenvalue.iloc[0] == pytest.approx(-single, rel=1e-2)


EDGES = {
    "gradient descent": (torch.optim.SGD, {}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "dampened": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    "Nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "Adam": (torch.optim.Adam, {"eps": 1.0}),  # whose denominator is 1, for tiny gradients
    "decay": (torch.optim.SGD, {"weight_decay": 3}),
    "momentum and decay": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 3}),
    "Nesterov and decay": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 3}),
    "AdamW": (torch.optim.AdamW, {"eps": 1.0, "weight_decay": 3}),
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize("ratio", [0.99, 1.01])
def test_the_optimizer_diverges_just_above_its_edge(name, ratio):
    kind, options = EDGES[name]
    model = nn.Linear(2, 2, bias=False).double()
    optimizer = kind(model.parameters(), lr=0.1, **options)
    settings = {"algorithm": kind.__name__, **optimizer.param_groups[0]}
    edge = module_of("optimizers")._edge(settings, is_preconditioned=kind is not torch.optim.SGD)

    nn.init.constant_(model.weight, 1e-100)
    sizes = []
    for _ in range(200):
        model.weight.grad = ratio * edge * model.weight.detach()
        optimizer.step()
        sizes.append(model.weight.abs().max().item())
    assert (max(sizes[150:]) > max(sizes[100:150])) == (ratio > 1)


@pytest.mark.parametrize(
    ("kind", "decays", "expected"),
    [
        (torch.optim.SGD, (3, 3), 17),
        (torch.optim.SGD, (0.01, 0), 19.99),
        (torch.optim.SGD, (3, 0), None),
        (torch.optim.SGD, (30, 30), None),
        (torch.optim.AdamW, (3, 3), 323),
        (torch.optim.Adam, (3, 3), None),
    ],
)
def test_the_edge_is_blank_where_weight_decay_leaves_it_unknown(kind, decays, expected):
    model = nn.Linear(4, 4)
    groups = [
        {"params": [model.weight], "weight_decay": decays[0]},
        {"params": [model.bias], "weight_decay": decays[1]},
    ]
    optimizer = kind(groups, lr=0.1)
    use = "hessian" if kind is torch.optim.SGD else "preconditioned-hessian"
    spectra = [{"use": use, "scope": "model", "top": 1}]

    def probe():
        return loss_of(model(INPUTS))

    recorder = rgcore.Recorder(model, "run", probe=probe, spectra=spectra)
    probe().backward()
    optimizer.step()
    recorder.step()
    row = recorder.close().fits.iloc[-1]
    assert row.sharpness > 0
    assert row.get("edge") == (expected and pytest.approx(expected))
