"""The Hessian's top ten values over a run's samples, beside hessian-eigenthings and curvlinops.

Each peer gets the cheapest setting that finds all ten to 0.1% at every sample. That setting is
chosen afterwards, against a reference, which no user could do. So hessian-eigenthings is also run
as a user would: with the fewest iterations at which it says itself that all ten have converged.
rg runs with its default tolerance.
The peers are not among rg's dependencies:

    pip install --no-deps --requirement benchmarks/curvature-peers.txt
"""

import copy
import functools
import os
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from measuring import PYTHON, alone, process, versus
from scipy.sparse.linalg import eigsh
from torch import nn
from torch.nn.functional import cross_entropy

import rgcore
from rg_inspect.probes import probe_subject

TOP = 10
ACCURACY = 1e-3
ITERATIONS = (25, 30, 35, 40, 45, 50, 60, 70, 80, 100)  # hessian-eigenthings' max_iter
TOLERANCES = (3e-2, 1e-2, 1e-3, 1e-4)  # of ARPACK, which curvlinops leaves the solving to
# On a busy machine, CPU time says more than the clock does.
CLOCK = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter


class Logits(nn.Module):
    """A language model that returns its logits as [tokens, vocabulary]."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens, use_cache=False).logits.flatten(0, 1)


class PlainSilu(nn.Module):
    """curvlinops uses forward-mode derivatives, which torch lacks for the gradient of its SiLU."""

    def forward(self, inputs):
        return inputs * inputs.sigmoid()


def mlp_job():
    """784-256-256-10 on MNIST, with 1,024 digits as the probe."""
    data = rgcore.choose("dataset", "mnist").build()
    data.load()
    hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(256, 10))
    return model, data.batches(0, 128, 0), next(data.batches(1, 1024, 0))


def llama_job():
    """Two blocks of width 64 on the bytes of Python's help texts, with 512 bytes as the probe."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=4,
        attn_implementation="eager",  # the peers cannot differentiate fused attention twice
    )
    text = torch.tensor(list("".join(topics.values()).encode()))

    def batch():
        starts = torch.randint(len(text) - 65, (8, 1))
        windows = text[starts + torch.arange(65)]
        return windows[:, :-1], windows[:, 1:].flatten()

    return Logits(LlamaForCausalLM(config)), iter(batch, None), batch()


def samples_of(job, steps=(0, 30, 60, 90)):
    """Copies of the model at these steps of AdamW, and the probe."""
    torch.manual_seed(0)
    model, batches, probe = job()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    samples = []
    for step in range(steps[-1] + 1):
        if step in steps:
            samples.append(copy.deepcopy(model).eval())
        inputs, targets = next(batches)
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return samples, probe


def by_rg(model, batch, spectrum):
    """All that a sample costs a recorder: with the checks of the probe, and the model's copy."""
    subject = probe_subject(model, [lambda: cross_entropy(model(batch[0]), batch[1])], [], seed=0)
    with subject.probe(0) as probe:
        return spectrum.measure(probe, rgcore.WHOLE_MODEL).values


def by_eigenthings(model, batch, setting, must_converge=False):
    from hessian_eigenthings.algorithms import lanczos
    from hessian_eigenthings.operators import HessianOperator

    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    hessian = HessianOperator(model, [batch], loss)
    found = lanczos(
        hessian, k=TOP, max_iter=setting, tol=ACCURACY, reorthogonalize=True, which="LA", seed=0
    )
    if must_converge and not found.converged.all():
        return np.zeros(TOP)
    return found.eigenvalues.numpy()


def by_curvlinops(model, batch, setting):
    from curvlinops import HessianLinearOperator

    model = copy.deepcopy(model)
    for layer in list(model.modules()):
        if hasattr(layer, "act_fn"):
            layer.act_fn = PlainSilu()
    parameters = list(model.parameters())
    hessian = HessianLinearOperator(
        model,
        nn.CrossEntropyLoss(),
        parameters,
        [batch],
        check_deterministic=False,
    )
    start = np.random.default_rng(0).standard_normal(hessian.shape[0]).astype(np.float32)
    return eigsh(
        hessian.to_scipy(), TOP, which="LA", tol=setting, v0=start, return_eigenvectors=False
    )


def timed(solve, samples, references):
    """The seconds for all samples, and the worst error. It stops at one that is too large."""
    seconds = 0.0
    worst = 0.0
    for model, reference in zip(samples, references, strict=True):
        start = CLOCK()
        values = solve(model)
        seconds += CLOCK() - start
        worst = max(worst, abs(np.sort(values) / np.sort(reference) - 1).max())
        if worst > ACCURACY:
            break
    return seconds, worst


def cheapest(peer, settings, samples, batch, references):
    for setting in settings:
        solve = functools.partial(peer, batch=batch, setting=setting)
        seconds, worst = timed(solve, samples, references)
        if worst <= ACCURACY:
            return seconds, setting
    raise RuntimeError(f"The peer reaches 0.1% at none of {settings}")


def curvature(repeat):
    table = {"use": "hessian", "top": TOP, "least": False, "trace_draws": 0}
    spectrum = rgcore.choose("spectrum", table).build()
    for name, job in (("MLP", mlp_job), ("Llama", llama_job)):
        samples, batch = samples_of(job)
        references = [by_eigenthings(model, batch, ITERATIONS[-1]) for model in samples]
        ours = functools.partial(by_rg, batch=batch, spectrum=spectrum)
        rounds = [timed(ours, samples, references) for _ in range(repeat)]
        seconds, worst = np.median(rounds, axis=0)
        yield alone(f"{name}: rg's largest relative error", worst, "", "<= 0.001")

        theirs, iterations = cheapest(by_eigenthings, ITERATIONS, samples, batch, references)
        what = f"{name}: hessian-eigenthings, {iterations} iterations"
        yield versus(what, theirs, seconds, target="2x")

        checked = functools.partial(by_eigenthings, must_converge=True)
        longer = [each for each in ITERATIONS if each >= iterations]
        theirs, iterations = cheapest(checked, longer, samples, batch, references)
        what = f"{name}: the same until it says converged, {iterations} iterations"
        yield versus(what, theirs, seconds)

        theirs, tolerance = cheapest(by_curvlinops, TOLERANCES, samples, batch, references)
        yield versus(f"{name}: curvlinops, tolerance {tolerance}", theirs, seconds, target="2x")


_DISTILGPT2 = """
import rgcore, transformers
from pydoc_data.topics import topics
name = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokens = tokenizer(topics["types"][:2000], return_tensors="pt").input_ids[:, :128].view(2, 64)
spectrum = {"use": "hessian", "scope": "model", "top": 1, "least": False, "trace_draws": 0}
run = rgcore.inspect(model, probe=lambda: model(tokens, labels=tokens).loss, spectra=[spectrum])
print(run.fits.sharpness.item(), run.fits.products.item())
"""


def curvature_memory(repeat):
    finished = process(*PYTHON, "-c", _DISTILGPT2)
    sharpness, products = map(float, finished.output.split())
    what = f"distilgpt2's top value on 128 tokens ({sharpness:.1f}, in {products:.0f} products)"
    yield alone(what, finished.megabytes, "MB", "< 6,000")
    yield alone("the same", finished.seconds)
