"""What the ranks other than the leader do: take the steps that it orders."""

import io
import json
from typing import Any

import torch

from ..base.errors import InputError
from ..kernels.isolation import default_settings
from ..kernels.threads import reserved_cores
from ..plugin.registry import Registry
from ..spec.draft import Draft
from ..spec.sections import Spec
from ..spec.structure import unstructure
from ..store.manifest import digest
from .device import configured
from .experiment import Experiment
from .learner import Learner
from .ranks import Order, Ranks
from .resume import data_record, training_code
from .stopping import stop_on_signals


def call_followers(ranks: Ranks, learner: Learner, data: str) -> None:
    """The leader's side of `follow`, once it is ready to step. `data` is the data's identity."""
    if ranks.count > 1:
        experiment = learner.experiment
        state = _serialised(learner) if learner.step else None
        ranks.from_leader((json.dumps(unstructure(experiment.spec)), state))
        _connect(ranks, experiment, data)


def follow(ranks: Ranks, registry: Registry) -> None:
    """Returns at once if the leader has found nothing to train."""
    with stop_on_signals() as stop, default_settings():
        if (call := ranks.from_leader()) is None:
            return
        spec = Draft(json.loads(call[0]), "").check(Spec, registry)
        with configured(spec.train, device := ranks.device(spec.train.device)):
            experiment = Experiment(spec, device)
            data, learner = data_record(spec, experiment.dataset), Learner(experiment, ranks, None)
            if call[1]:
                learner.load_state_dict(_on_cpu(call[1]))
            del call
            _connect(ranks, experiment, data["identity"])
            with reserved_cores(experiment.spare_cores()):  # as the leader does, for the same bits
                while (order := ranks.exchange(stop=stop())[0]) != Order.END:
                    learner.advance() if order == Order.STEP else learner.compare_ranks()


def _serialised(learner: Learner) -> bytes:
    """Its state as bytes. A pickled tensor would be rebuilt on the leader's GPU, by every rank."""
    buffer = io.BytesIO()
    torch.save(learner.state_dict(), buffer)
    return buffer.getvalue()


def _on_cpu(serialised: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(serialised), map_location="cpu", weights_only=True)


def _connect(ranks: Ranks, experiment: Experiment, data: str) -> None:
    ranks.have_met = True
    about = [data, training_code(experiment.spec, []), experiment.device.type]
    if not ranks.agree(digest(about)):
        raise InputError("The ranks differ in their data, their plugins' code or their devices.")
    ranks.connect(experiment.device)
