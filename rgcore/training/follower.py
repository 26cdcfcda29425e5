"""What the ranks other than the leader do: take the steps that it commands.

They wait while the leader opens the run folder. It then broadcasts the spec and, on a resume, its
state; or None, if there is nothing to train.
"""

import io
import json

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
from .ranks import Command, Ranks
from .resume import data_record, training_code
from .stopping import stop_on_signals


def call_followers(ranks: Ranks, learner: Learner, data_identity: str) -> None:
    """The leader's side of `follow`, once it is ready to step."""
    if ranks.world_size == 1:
        return
    spec_text = json.dumps(unstructure(learner.experiment.spec))
    state = _serialise_state(learner) if learner.step > 0 else None
    ranks.broadcast((spec_text, state))
    _connect(ranks, learner.experiment, data_identity)


def follow(ranks: Ranks, registry: Registry) -> None:
    """Train along with the leader. Returns at once if it has found nothing to train."""
    with stop_on_signals() as stop, default_settings():
        call = ranks.broadcast()
        if call is None:
            return
        spec_text, state = call
        spec = Draft(json.loads(spec_text), "").check(Spec, registry)
        device = ranks.device(spec.train.device)

        with configured(spec.train, device):
            experiment = Experiment(spec, device)
            data = data_record(spec, experiment.dataset)
            learner = Learner(experiment, registry, ranks, observation=None)
            if state:
                _load_state(learner, state)
            del call, state  # they hold a whole checkpoint
            _connect(ranks, experiment, data["identity"])

            with reserved_cores(experiment.spare_cores()):  # as the leader does, for the same bits
                while True:
                    command, _ = ranks.barrier(stop=stop())
                    if command == Command.END:
                        return
                    if command == Command.STEP:
                        learner.advance()
                    else:
                        learner.compare_ranks()


def _serialise_state(learner: Learner) -> bytes:
    """As bytes, because every rank would rebuild a pickled tensor on the leader's GPU."""
    buffer = io.BytesIO()
    torch.save(learner.state_dict(), buffer)
    return buffer.getvalue()


def _load_state(learner: Learner, serialised: bytes) -> None:
    state = torch.load(io.BytesIO(serialised), map_location="cpu", weights_only=True)
    learner.load_state_dict(state)


def _connect(ranks: Ranks, experiment: Experiment, data_identity: str) -> None:
    """Check that the ranks have built the same experiment, and join their devices."""
    ranks.followers_called = True
    identity = [data_identity, training_code(experiment.spec, []), experiment.device.type]
    if not ranks.all_equal(digest(identity)):
        raise InputError("The ranks differ in their data, their plugins' code or their devices.")
    ranks.init_device_group(experiment.device)
