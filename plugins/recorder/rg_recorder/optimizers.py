"""The job's optimizers: those that it has named, or else those that the recorder finds.

An optimizer is found when it steps, through torch's global hook, and is known for this model's by
the parameters that it holds. Before any has stepped, as just after a restart, the recorder looks
among the objects in memory. It keeps no optimizer alive.
"""

import gc
import inspect
import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from rgcore.base.errors import InputError

# The attributes in which wrappers keep what they wrap.
_INNER = ("optimizer", "_optimizer", "optim", "base_optimizer", "optimizers", "chained_optimizers")
_GROUPS = ("param_groups", "param_groups_master")  # the second is apex's


@attrs.define
class _Sighting:
    """What is known of an optimizer that has stepped."""

    wrappers: list[weakref.ref[Any]]
    order: int = 0  # of its latest step, among those of all optimizers


class JobOptimizers:
    """Finds the optimizers that train a model, unless some are `given`. Call `close` at the end."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._stepped: weakref.WeakKeyDictionary[Any, _Sighting] = weakref.WeakKeyDictionary()
        self._steps = itertools.count()
        self._in_memory: list[weakref.ref[Any]] | None = None  # looked for once at most
        self._hook = None
        if given is None:
            self._hook = register_optimizer_step_post_hook(self._on_step)

    def of(self, parameters: Sequence[Tensor]) -> list[Any]:
        """The optimizers of these parameters or of their masters, with wrappers and wrapped."""
        if self._given is not None:
            return with_wrapped(self._given)

        found = []
        for optimizer in _training(parameters, self._still_in_use()):
            found += [*_alive(self._stepped[optimizer].wrappers), optimizer]
        if not found and _could_change_the_weights(parameters):
            if self._in_memory is None:
                self._in_memory = [weakref.ref(each) for each in _optimizers_in_memory()]
            found = _training(parameters, _uncontested(_alive(self._in_memory)))
        return with_wrapped(found)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():  # what follows would break the job's graph
            return
        if optimizer not in self._stepped:
            self._stepped[optimizer] = _Sighting(_wrappers_on_the_stack(optimizer))
        self._stepped[optimizer].order = next(self._steps)

    def _still_in_use(self) -> list[Any]:
        """Those that have stepped, but for any whose tensors another has stepped since."""
        latest_first = sorted(self._stepped, key=lambda each: -self._stepped[each].order)
        taken: set[int] = set()
        in_use = []
        for optimizer in latest_first:
            held = _held_by(optimizer)
            if held.isdisjoint(taken):
                in_use.append(optimizer)
            taken |= held
        return in_use


def with_wrapped(given: Any) -> list[Any]:
    """The given optimizer or optimizers, each followed by those that it wraps."""
    found: dict[int, Any] = {}  # by id

    def visit(value: Any) -> None:
        if isinstance(value, list | tuple):
            for member in value:
                visit(member)
        elif _is_optimizer(value):
            if id(value) not in found:
                found[id(value)] = value
                visit([vars(value).get(name) for name in _INNER])
        elif not found:
            raise InputError(
                f"optimizer must be an optimizer or a list of them, not a {type(value).__name__}."
            )

    visit(given)
    return list(found.values())


def param_groups(optimizer: Any) -> list[Mapping[str, Any]]:
    groups: list[Mapping[str, Any]] = []
    for name in _GROUPS:
        groups += getattr(optimizer, name, None) or []
    return groups


def is_trained_in_16_bits(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16)


def _held_by(optimizer: Any) -> set[int]:
    """The ids of the tensors that it updates."""
    return {id(tensor) for group in param_groups(optimizer) for tensor in group["params"]}


def _training(parameters: Sequence[Tensor], optimizers: list[Any]) -> list[Any]:
    """Those of the optimizers that train these parameters."""
    ids = {id(parameter) for parameter in parameters}
    holding = [each for each in optimizers if not ids.isdisjoint(_held_by(each))]
    if not holding and any(is_trained_in_16_bits(parameter) for parameter in parameters):
        return optimizers  # any may hold masters in their stead, which only the values can tell
    return holding


def _uncontested(optimizers: list[Any]) -> list[Any]:
    """Leave out those that share tensors, since only a step could tell which is in use.

    A wrapper has the very groups of the optimizer inside it, and the two count as one.
    """
    by_groups = {id(each.param_groups): _held_by(each) for each in optimizers}
    holders = Counter(itertools.chain.from_iterable(by_groups.values()))
    return [each for each in optimizers if all(holders[held] == 1 for held in _held_by(each))]


def _wrappers_on_the_stack(optimizer: Optimizer) -> list[weakref.ref[Any]]:
    """The objects whose `step` has called this one's. The hook misses those of other classes."""
    wrappers = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step":
            caller = frame.f_locals.get("self")
            if getattr(caller, "param_groups", None) is optimizer.param_groups:
                wrappers.append(weakref.ref(caller))
        frame = frame.f_back
    return wrappers


def _could_change_the_weights(parameters: Sequence[Tensor]) -> bool:
    """Whether there may be masters or a schedule-free optimizer. Else no search is worth it."""
    if any(is_trained_in_16_bits(parameter) for parameter in parameters):
        return True
    return any(hasattr(kind, "eval") for kind in _subclasses(Optimizer))


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _optimizers_in_memory() -> list[Any]:
    """Only the objects' types are asked at first, since a lazy object may act on any lookup."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _is_optimizer_class(kind)}
    found = [each for each in objects if type(each) in kinds]
    return [each for each in found if isinstance(getattr(each, "param_groups", None), list)]


def _is_optimizer_class(kind: type) -> bool:
    """Whether it is one of torch's, or a schedule-free wrapper."""
    if Optimizer in kind.__mro__:
        return True
    members = ("step", "eval", "param_groups")
    return all(any(name in vars(base) for base in kind.__mro__) for name in members)


def _alive(references: Sequence[weakref.ref[Any]]) -> list[Any]:
    objects = [reference() for reference in references]
    return [each for each in objects if each is not None]


def _is_optimizer(value: Any) -> bool:
    """Many wrappers do not derive from torch's class, so anything with a `step` method counts."""
    return callable(getattr(value, "step", None)) and not isinstance(value, type)
