"""A recording on several ranks: the ordinary `Session` runs on rank 0, and the others serve it.

At most steps no rank sends anything. A sample of the weights or a reading of health is a *meeting*:

1. All ranks come to a barrier, which checks that they are there for the same purpose.
2. Rank 0 runs the session's method. The others answer the calls of its sampler.
3. Rank 0 broadcasts the outcome: the session's position, and its failure if there was one.

So a failure on any rank is raised on all of them. One on rank 0 between two meetings, such as a
full disk, is told to the user at once, and to the other ranks at the next barrier.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from rg_health.contract import Alert
from rg_health.log import Checkup
from rgcore.base.errors import InputError, RgError
from rgcore.seams.specs import unstructure
from rgcore.seams.writer import CapturePlan, deciding, digest

from ..metric_rows import Metrics
from ..options import Options
from ..planning import Plan, plan_recording
from ..position import Position
from ..session import Session
from .group import WORK_TIMEOUT, Group, RankLostError
from .sampler import Call, HelpingSampler, LeadingSampler, Shares, divide
from .weights import GatheredWeights


class _Outcome(NamedTuple):
    """The end of a meeting."""

    position: Position
    failure: RgError | None


class DistributedSession:
    """Has the methods of `Session`. All ranks call them alike, but for `log` and `commit`."""

    _capture_plan: CapturePlan  # once it is open
    plan: Plan  # likewise

    def __init__(
        self, options: Options, group: Group, on_failure: Callable[[RgError], None]
    ) -> None:
        """`on_failure` is told of a failure that cannot be raised until the next meeting."""
        self.position = Position()
        self.is_leader = group.rank == 0
        self._options = options
        self._group = group
        self._on_failure = on_failure
        self._weights: GatheredWeights | None = None
        self._session: Session | None = None  # on rank 0
        self._helper: HelpingSampler | None = None  # on the other ranks
        self._failure: RgError | None = None  # this rank's own, outside a meeting

    @property
    def tells_user(self) -> bool:
        """Whether this rank should print a failure: it is rank 0, or the one that has failed."""
        if self._group.rank == 0 or self._failure:
            return True
        return self._helper is not None and self._helper.has_failed

    def open(self) -> None:
        try:
            plan = plan_recording(self._options, functools.partial(GatheredWeights, self._group))
            assert isinstance(plan.weights, GatheredWeights)
            self._weights = plan.weights
            self.plan = plan
            replica_digest = plan.weights.replica_digest()
            settings_digest = _settings_digest(self._options, plan)
        except Exception as error:
            self._failure = self._group.sendable(error)
        self._group.barrier("the start", self._failure)

        if not self._is_same_on_all_ranks(settings_digest):
            raise InputError(
                "The ranks gave their recorders different models or settings. Give them all the "
                "same, or give each different one a folder of its own."
            )
        are_replicas = self._is_same_on_all_ranks(replica_digest)
        shares = self._share_out(plan, are_replicas)

        if self._group.rank == 0:
            self._outside_meeting(lambda: self._make_session(plan, shares, are_replicas))
        else:
            self._helper = HelpingSampler(self._options.model, plan, self._group)
        self._meet("the opening", Session.open)

    def seek(self, step: int, is_jobs_count: bool) -> None:
        self._meet(f"a restart at step {step}", lambda session: session.seek(step, is_jobs_count))

    def advance(self, step: int, metrics: Metrics) -> None:
        if self._session is None or self._failure:
            self.position.advance(step, self._capture_plan)
        else:
            self._outside_meeting(functools.partial(self._session.advance, step, metrics))

    def observe(self) -> None:
        self._meet(f"step {self.position.step}", Session.observe)

    def judge(self, checkup: Checkup) -> list[Alert]:
        """Every rank gets the alerts of rank 0's reading."""
        alerts: list[Alert] = []
        purpose = f"the reading of step {self.position.step}"
        self._meet(purpose, lambda session: alerts.extend(session.judge(checkup)))
        return self._group.broadcast(alerts)

    def log(self, metrics: Metrics) -> None:
        if self._session:
            self._outside_meeting(functools.partial(self._session.log, metrics))

    def commit(self) -> None:
        if self._session:
            self._outside_meeting(self._session.commit)

    def finish(self) -> None:
        self._meet(f"the end, at step {self.position.step}", Session.finish)
        self._group.leave()

    def abandon(self, error: BaseException, is_jobs_error: bool) -> None:
        """End the recording without a message to the other ranks, which may be anywhere."""
        self._group.leave()
        if self._weights:
            self._weights.readers = []  # there are no turns to take any more
        if self._session:
            self._session.abandon(error, is_jobs_error)

    def _is_same_on_all_ranks(self, value: object) -> bool:
        values = self._group.gather(value)
        return self._group.broadcast(all(theirs == value for theirs in values))

    def _share_out(self, plan: Plan, are_replicas: bool) -> Shares:
        """Give each rank its matrices. If the ranks' weights differ, rank 0 takes them all."""
        assert self._weights
        self._capture_plan = plan.observer.plan
        shares = divide(self._capture_plan.analysed, self._group.size if are_replicas else 1)
        plan.observer.matrices = shares.get(self._group.rank, [])
        self._weights.readers = sorted(shares)
        return shares

    def _make_session(self, plan: Plan, shares: Shares, are_replicas: bool) -> None:
        sampler = LeadingSampler(self._options.model, plan, self._group, shares)
        self._session = Session(self._options, plan, sampler, ranks=self._group.size)
        self.position = self._session.position
        if not are_replicas:
            first = self._group.global_ranks[0]
            message = f"The ranks hold different weights, so those of rank {first} are recorded."
            self._session.notices["ranks"] = message

    def _outside_meeting(self, work: Callable[[], None]) -> None:
        """Do something on rank 0 alone. A failure is held until the next barrier."""
        if self._failure:
            return
        try:
            work()
        except Exception as error:
            self._failure = self._group.sendable(error)
            if not isinstance(self._failure, InputError):  # which the job will get itself
                self._on_failure(self._failure)

    def _meet(self, purpose: str, work: Callable[[Session], None]) -> None:
        self._group.barrier(purpose, self._failure)
        outcome = self._lead(work) if self._group.rank == 0 else self._follow()
        self.position = outcome.position
        if outcome.failure is not None:
            raise outcome.failure

    def _lead(self, work: Callable[[Session], None]) -> _Outcome:
        assert self._session
        failure = None
        try:
            work(self._session)
        except RankLostError:
            raise
        except Exception as error:
            failure = self._group.sendable(error)
        return self._group.broadcast(_Outcome(self.position, failure), WORK_TIMEOUT)

    def _follow(self) -> _Outcome:
        assert self._helper
        while True:
            message: Call | _Outcome = self._group.recv(0, WORK_TIMEOUT)
            if isinstance(message, _Outcome):
                return message
            self._helper.answer(message)


def _settings_digest(options: Options, plan: Plan) -> str:
    """A digest of all that the ranks must agree on."""
    spec = plan.settings.spec
    shapes = [(matrix.name, matrix.shape) for matrix in plan.found.matrices.values()]
    tables = [deciding(unstructure(spec.analysis)), unstructure(spec.capture)]
    return digest(
        [shapes, tables, spec.seed, options.start, options.last_step, options.watch.every]
    )
