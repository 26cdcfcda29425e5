"""Second derivatives through `Model.loss` are those of plain cross-entropy and plain attention."""

import pytest
import torch
from support import gaussian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import rgcore
from rgcore.kernels import attention, head_loss

DATA = rgcore.DataInfo("tokens", 12, 50)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def derivatives(loss, tensors, order=2):
    """The gradient, then that of its product with a fixed direction, and so on."""
    for seed in range(order):
        gradients = torch.autograd.grad(loss, tensors, create_graph=seed < order - 1)
        loss = sum((each * gaussian(*each.shape, seed=seed + 7)).sum() for each in gradients)
    return gradients


def assert_near(found, expected, tolerance):
    found = torch.cat([each.flatten() for each in found])
    expected = torch.cat([each.flatten() for each in expected])
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("words", [30, 2100])
def test_the_head_in_parts(words, order, monkeypatch):
    monkeypatch.setattr("rgcore.kernels.head.CPU_LOGITS", 4 * words)
    hidden = gaussian(10, 6, dtype=torch.float64).requires_grad_()
    weight = gaussian(words, 6, seed=1, dtype=torch.float64).requires_grad_()
    targets = torch.arange(10) % 7
    # Squared, so that the gradient which comes from above depends on the inputs too.
    found = derivatives(head_loss(hidden, weight, targets) ** 2, [hidden, weight], order)
    expected = derivatives(cross_entropy(hidden @ weight.T, targets) ** 2, [hidden, weight], order)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("mask", [None, gaussian(5, 5), gaussian(5, 5) > -1])
def test_attention_keeps_the_fused_bits_and_gains_second_derivatives(mask):
    x = gaussian(2, 2, 5, 8).requires_grad_()

    def loss(attend):
        return attend(x, x, x.sin(), mask, scale=0.2).square().sum()

    fused = derivatives(loss(scaled_dot_product_attention), [x], order=1)
    torch.testing.assert_close(derivatives(loss(attention), [x], order=1), fused, rtol=0, atol=0)
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(loss(scaled_dot_product_attention), [x])
    assert_near(derivatives(loss(attention), [x]), expected, 1e-5)


def library_model(kind, config):
    table = {"use": "transformers", "type": kind, "config": config}
    return pytest.param(table, id=kind, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "table",
    [
        pytest.param({"use": "gpt", "blocks": 2, "heads": 2, "width": 16}, id="gpt"),
        library_model("llama", LLAMA),
        library_model("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
        library_model("phi", SIZES | {"intermediate_size": 24}),
        library_model("mixtral", LLAMA | EXPERTS),
        library_model("gemma2", LLAMA | {"head_dim": 8}),
    ],
)
def test_hessian_vector_products_of_a_model(table):
    torch.manual_seed(0)
    model = rgcore.choose("model", table).build(DATA)
    model.module.eval()
    tokens = torch.randint(DATA.classes, (3, DATA.input_size + 1))
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    parameters = list(model.parameters().values())
    with sdpa_kernel(SDPBackend.MATH):
        output = model.module(inputs)
    logits = getattr(output, "logits", output)
    expected = derivatives(cross_entropy(logits.flatten(0, 1), targets.flatten()), parameters)

    assert_near(derivatives(model.loss((inputs, targets)), parameters), expected, 1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model.loss((inputs, targets))
    assert_near(derivatives(rounded, parameters), expected, 0.1)
