"""Suites for what the training loop uses."""

import copy
import functools
import itertools
import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ..base.errors import RgError
from ..contracts.analysis import Spectrum
from ..contracts.training import Batch, DataInfo, Model, Optimizer, RetractionError
from ..factors import orthogonality_error
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.draft import Draft
from ..spec.sections import Spec
from ..store.folder import RunFolder
from ..store.run import open_run
from ..store.weights import load_checkpoint, save_checkpoint
from ..training.start import Permissions, start
from ..training.state import IS_PLAIN, state_keeper
from ..training.stepping import has_modes, step_optimizer
from . import toy
from .expect import ContractError, expect, gaussian, same_bits

# Between an optimizer's move and the way down. A random move's is 0, give or take 0.01.
MIN_COSINE = 0.05


def _take(batches: Any, count: int) -> list[Batch]:
    return list(itertools.islice(batches, count))


def check_dataset(chosen: Component) -> None:
    """A dataset's stream depends on the seed alone and resumes anywhere. Its probes are fixed."""
    data = chosen.build()
    twin = chosen.build()
    expect(data.batches_per_epoch(4) > 0, "An epoch must hold some batches.")
    expect(json.dumps(data.load()) == json.dumps(twin.load()), "Its identity changes at each load.")

    random_state = torch.get_rng_state()
    stream = _take(data.batches(1, 4, 0), 6)
    expect(torch.equal(random_state, torch.get_rng_state()), "It draws from torch's own generator.")
    expect(same_bits(stream, _take(twin.batches(1, 4, 0), 6)), "One seed gives two streams.")
    expect(not same_bits(stream, _take(data.batches(2, 4, 0), 6)), "The seed changes nothing.")
    for first in (3, math.ceil(data.batches_per_epoch(4)) - 1):
        run_up = min(2, first)  # batches that the unbroken stream gives before `first`
        whole = _take(data.batches(1, 4, first - run_up), 5)[run_up : run_up + 3]
        resumed = _take(twin.batches(1, 4, first), 3)
        expect(len(resumed) == 3, "The stream must go on past the end of an epoch.")
        expect(same_bits(whole, resumed), f"From batch {first}, a resumed stream differs.")

    probes = {split: _take(data.probe(split), 3) for split in ("train", "val", "test")}
    for split, probe in probes.items():
        expect(
            probe and same_bits(probe, _take(twin.probe(split), 3)), f"The {split} probe varies."
        )
    expect(not same_bits(probes["val"], probes["test"]), "The val and test probes are the same.")

    for batch in (*stream, *probes["test"]):
        if isinstance(batch, Mapping):
            continue  # only the model knows what its keys mean
        inputs, targets = batch
        expect(inputs[0].numel() == data.info.input_size, "Inputs differ from info.input_size.")
        expect(0 <= targets.min() <= targets.max() < data.info.classes, "A target is no class.")


def _seeded_model(config: Any, data: DataInfo) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model: Model = config.build(data)
        if not model.matrices:
            model.infer_matrices(data)
        return model


def check_model(chosen: Component, data: DataInfo = toy.INFO) -> None:
    """A model is fixed by its seed, lists real matrices, and trains all of its parameters."""
    model = _seeded_model(chosen, data)
    twin = _seeded_model(chosen, data)
    expect(same_bits(model.parameters(), twin.parameters()), "One seed gives two sets of weights.")
    parameters = dict(model.module.named_parameters())
    expect(model.matrices, "It lists no matrix.")
    for name, info in model.matrices.items():
        expect(
            set(info.factors or [name]) <= set(parameters), f"{name} is listed, but no parameter."
        )
        expect(info.factors or parameters[name].ndim > 1, f"{name} is listed, but no matrix.")

    numbers = gaussian(8, data.input_size)
    tokens = (numbers.abs() * 1e4).long() % data.classes
    numbers = numbers.view(8, *data.batch_shape)
    batch = (tokens, tokens.roll(1)) if data.kind == "tokens" else (numbers, tokens[:, 0])
    loss = model.loss(batch)
    expect(loss.shape == () and loss.isfinite(), "The loss must be one finite number.")
    loss.backward()
    unused = [name for name, p in model.parameters().items() if p.grad is None]
    expect(not unused, f"No gradient reaches {', '.join(unused)}.")

    model.module.eval()
    with torch.no_grad():
        metrics = model.evaluate([batch])
        expect(
            "loss" in metrics and metrics == model.evaluate([batch]),
            "evaluate() needs a steady loss.",
        )
        agree = math.isclose(metrics["loss"], float(model.loss(batch)), rel_tol=1e-4)
        expect(agree, "evaluate() and loss() disagree on one batch.")


def _descend(model: Model, optimizer: Optimizer, first: int, count: int, without: str = "") -> None:
    """Take `count` steps from batch `first`. Names that begin with `without` get no gradient."""

    @torch.enable_grad()
    def backward(batch: Batch) -> Tensor:
        model.module.zero_grad()
        loss = model.loss(batch)
        loss.backward()
        for name, parameter in model.parameters().items():
            if without and name.startswith(without):
                parameter.grad = None
        return loss.detach()

    if has_modes(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    for batch in _take(toy.Clusters().batches(0, 48, first), count):
        backward(batch)
        gradients = {n: p.grad.clone() for n, p in model.parameters().items() if p.grad is not None}
        with torch.no_grad():
            try:
                if step_optimizer(optimizer, functools.partial(backward, batch)):
                    continue  # the closure has replaced .grad
            except Exception as error:
                cause = "with a gradient missing" if without else "on a plain step"
                raise ContractError(f"It raised {cause}: {error!r}") from error
        left = {n: p.grad for n, p in model.parameters().items() if p.grad is not None}
        expect(same_bits(gradients, left), "It changed .grad.")


def _check_descent(model: Model, optimizer: Optimizer) -> None:
    """How far the loss falls depends on the rate. A small fall passes if the way was downhill."""
    (batch,) = toy.Clusters().probe("val")
    parameters = list(model.parameters().values())
    first_weights = parameters_to_vector(parameters).detach()
    first_loss = model.loss(batch)
    downhill = -parameters_to_vector(torch.autograd.grad(first_loss, parameters))
    before = first_loss.item()

    _descend(model, optimizer, 0, 30)
    after = model.loss(batch).item()
    moved = parameters_to_vector(parameters).detach() - first_weights
    cosine = float(moved @ downhill / (moved.norm() * downhill.norm()))
    expect(
        after < 0.95 * before or (after <= before and cosine > MIN_COSINE),
        f"In 30 steps the loss went from {before:.4g} to {after:.4g}, and the weights' move had a "
        f"cosine of {cosine:.2f} with the way down.",
    )


def check_optimizer(chosen: Component) -> None:
    """An optimizer descends, resumes exactly, skips missing gradients and obeys its rates."""

    def fresh() -> tuple[Model, Optimizer]:
        model = _seeded_model(toy.ToyModel(), toy.INFO)
        return model, chosen.build(model)

    model, optimizer = fresh()
    members = sorted(id(p) for group in optimizer.param_groups for p in group["params"])
    expect(
        members == sorted(map(id, model.parameters().values())), "Each parameter needs one group."
    )
    _check_descent(model, optimizer)

    other, resumed = fresh()
    other.module.load_state_dict(model.module.state_dict())
    with tempfile.TemporaryDirectory() as scratch:
        try:
            registry = Registry.discover()
            state = state_keeper(model, optimizer, registry).state_dict()
            # The contract is that its state_dict() is enough, whatever else a plugin may save.
            state = {key: state[key] for key in ("optimizer", IS_PLAIN) if key in state}
            file = Path(scratch, "state.pt")
            save_checkpoint(file, state)
            state_keeper(other, resumed, registry).load_state_dict(load_checkpoint(file))
        except RgError as error:
            raise ContractError(str(error)) from error
    _descend(model, optimizer, 30, 3)
    _descend(other, resumed, 30, 3)
    expect(same_bits(model.parameters(), other.parameters()), "A resume changes the weights.")

    idle = copy.deepcopy({n: p for n, p in model.parameters().items() if n.startswith("fc2")})
    _descend(model, optimizer, 33, 2, without="fc2")
    expect(
        same_bits(idle, {n: model.parameters()[n] for n in idle}),
        "It moved a parameter that had no gradient.",
    )
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    still = copy.deepcopy(model.parameters())
    _descend(model, optimizer, 35, 1)
    expect(same_bits(still, model.parameters()), 'It ignores group["lr"], which the schedule sets.')


def check_schedule(chosen: Component) -> None:
    """A schedule has no state, and its rates lie between 0 and the peak."""
    for steps in (1, 2, 200):
        schedule = chosen.build(steps, 20.0)
        twin = chosen.build(steps, 20.0)
        rates = [schedule(update, 0.5, 0.1) for update in range(steps)]
        backwards = [twin(update, 0.5, 0.1) for update in reversed(range(steps))]
        expect(rates == backwards[::-1], "The rate must depend on the update's number alone.")
        expect(all(0 <= rate <= 0.5 + 1e-12 for rate in rates), "A rate is outside 0 to the peak.")
    expect(max(rates) > 0.25, "The rate never comes near to the peak.")


def check_intervention(chosen: Component, analysis: dict[str, Any] | None = None) -> None:
    """On a model with fc1, fc2 and fc3: 12 steps, against 5 and a resume."""
    registry = Registry.discover()
    registry.add("toy", lambda: toy)
    table = {"data": "toy:toy", "model": "toy:toy", "optimizer": "builtin:adamw", "capture": "none"}
    tables = {"analysis": {"every": 2, "nulls": []} | (analysis or {}), "train": {"steps": 12}}
    spec = attrs.evolve(Draft(table | tables, "").check(Spec, registry), interventions=(chosen,))
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        parts = Path(scratch, "parts")
        try:
            for out, steps in ((whole, 12), (parts, 5), (parts, 12)):
                train = attrs.evolve(spec.train, max_steps=steps, device="cpu")
                start(
                    attrs.evolve(spec, train=train),
                    RunFolder(out),
                    registry,
                    Permissions(resume=True),
                )
        except RgError as error:
            raise ContractError(str(error)) from error
        expect(open_run(whole).status == "complete", "Training diverged.")
        same = same_bits(open_run(whole).weights(), open_run(parts).weights())
        expect(same, "A resume changes the weights. Is all of its state in state_dict()?")


def check_publishing(chosen: Component, spec: dict[str, Any] | None = None) -> None:
    """For a spectrum that has a `publish`: four steps with it, against four steps without."""
    spectrum = chosen.build()
    if type(spectrum).publish is Spectrum.publish:
        return
    registry = Registry.discover()
    registry.add("toy", lambda: toy)
    table = {
        "data": "toy:toy",
        "model": "toy:toy",
        "optimizer": "builtin:adamw",
        "capture": "none",
        "train": {"steps": 4, "device": "cpu"},
        "analysis": {"every": 2, "spectra": [], "nulls": [], "metrics": []},
    }
    plain = Draft(table | (spec or {}), "").check(Spec, registry)
    watched = attrs.evolve(plain, analysis=attrs.evolve(plain.analysis, spectra=(chosen,)))
    with tempfile.TemporaryDirectory() as scratch:
        runs = []
        for name, each in (("watched", watched), ("plain", plain)):
            try:
                start(each, RunFolder(Path(scratch, name)), registry, Permissions())
            except RgError as error:
                raise ContractError(str(error)) from error
            runs.append(open_run(Path(scratch, name)))
        errors = [row.reason for row in runs[0].fits.itertuples() if row.status == "error"]
        events = runs[0].folder.read_table("events")
        errors += [row["message"] for row in events if row["event"] == "error"]
        if errors:
            raise ContractError(f"In a run, {errors[0]}")
        same = same_bits(runs[0].weights(), runs[1].weights())
        expect(same, "publish() changes the run. Does it write into the optimizer's state?")


def check_retraction(chosen: Component) -> None:
    """A retraction gives orthonormal columns of the same span, or refuses the flawed factor."""
    retraction = chosen.build()
    multipliers = getattr(retraction, "multipliers", None)
    for rows, rank in ((96, 16), (16, 16), (40, 1)):
        exact = torch.linalg.qr(gaussian(3, rows, rank).double()).Q.float()
        for ratio in (1, 1.05, 3, 1000):
            factors = exact * torch.logspace(0, -math.log10(ratio), rank)
            factors = factors @ torch.linalg.qr(gaussian(rank, rank)).Q
            given = factors.clone()
            result = retraction(given)
            expect(same_bits(given, factors), "It changed its input.")
            expect(
                (result.shape, result.dtype) == (factors.shape, factors.dtype),
                "It changed the shape or dtype.",
            )
            error = float(orthogonality_error(result).max())
            expect(error < 1e-6, f"At a spread of {ratio}:1 it leaves an error of {error:.3g}.")
            if multipliers:
                found = multipliers(factors.mT @ factors)
                agree = found is None or (factors @ found - result).abs().max() < 1e-5
                expect(agree, f"At a spread of {ratio}:1 its multipliers give another result.")
            outside = factors - result @ (result.mT @ factors)
            expect(outside.abs().max() < 1e-5, "It changed the column space.")
        expect((retraction(exact) - exact).abs().max() < 1e-5, "It moved an orthonormal factor.")

    column = gaussian(96)
    flaws = {"a zero column": 0 * column, "a NaN": column * torch.nan, "a repeated column": column}
    for flaw, values in flaws.items():
        stack = torch.linalg.qr(gaussian(3, 96, 16)).Q
        stack[1, :, 0] = column
        stack[1, :, 7] = values
        expect(
            _refused(retraction, stack) == 1, f"For {flaw} it must raise RetractionError(index)."
        )
        if multipliers:
            expect(multipliers(stack.mT @ stack) is None, f"For {flaw} multipliers must be None.")


def _refused(retraction: Any, stack: Tensor) -> int | None:
    """The index of the factor that the retraction refuses, if it refuses any."""
    try:
        retraction(stack)
    except RetractionError as error:
        return error.index
    return None
