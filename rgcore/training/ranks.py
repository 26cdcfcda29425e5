"""The processes that share a run. Rank 0 leads: it alone evaluates, analyses and writes."""

import contextlib
import datetime
import enum
import os
import re
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, distributed

from ..base.errors import InputError, RgError
from ..kernels.devices import choose_device

# The others wait while the leader downloads a corpus or analyses. A death shows at once anyway.
PATIENCE = datetime.timedelta(days=1)
# NCCL does not notice a death. But the ranks meet on the CPU before each step, so on the GPU they
# never wait for the leader's other work, and a long wait there means that a rank is gone.
PATIENCE_ON_GPU = datetime.timedelta(minutes=10)
_PEER_IS_GONE = re.compile(r"(closed|reset) by peer|Broken pipe|remote process exited", re.I)


class Order(enum.IntEnum):
    """What the leader has the other ranks do next."""

    END = 0
    STEP = 1
    COMPARE = 2  # their weights with its own


@attrs.define
class Ranks:
    """This process among them. With one rank, no method talks to anything."""

    rank: int = 0
    count: int = 1
    have_met: bool = False  # whether the leader has called the others to train
    group: Any = None  # for tensors on the model's device; the default group is on the CPU

    @classmethod
    @contextlib.contextmanager
    def joined(cls) -> Iterator["Ranks"]:
        """The ranks that torchrun's variables describe."""
        try:
            distributed.init_process_group("gloo", timeout=PATIENCE)
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is set, but the ranks cannot meet: {error}") from None
        ranks = cls(distributed.get_rank(), distributed.get_world_size())
        try:
            yield ranks
        except BaseException as error:
            if ranks.group is not None:
                # An orderly end would wait for sums that the other ranks will never finish.
                ranks.group.abort()
            if _PEER_IS_GONE.search(str(error)):
                raise RgError("Another rank has stopped. Continue with --resume.") from error
            raise
        finally:
            distributed.destroy_process_group()

    def device(self, name: str) -> torch.device:
        """Each rank on a machine takes a GPU of its own."""
        device = choose_device(name)
        if self.count == 1 or device.type == "cpu":
            return device
        if name not in ("auto", "cuda"):
            raise InputError(f'With several ranks, train.device cannot be "{name}".')
        return choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")

    def connect(self, device: torch.device) -> None:
        if self.count > 1 and device.type == "cuda":
            self.group = distributed.new_group(backend="nccl", timeout=PATIENCE_ON_GPU)

    def from_leader(self, value: Any = None) -> Any:
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, 0)
        return box[0]

    def agree(self, value: Any) -> bool:
        """Whether every rank has given an equal value."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return all(each == value for each in values)

    def exchange(self, order: Order = Order.END, stop: bool = False) -> tuple[Order, bool]:
        """The leader's order, and whether any rank has been asked to stop."""
        if self.count == 1:
            return order, stop
        distributed.all_reduce(both := torch.tensor([order, stop]), distributed.ReduceOp.MAX)
        return Order(int(both[0])), bool(both[1])

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        if self.count > 1:
            operation = {"sum": distributed.ReduceOp.SUM, "max": distributed.ReduceOp.MAX}[how]
            tensor = tensor.detach().clone()
            distributed.all_reduce(tensor, operation, None if tensor.is_cpu else self.group)
        return tensor
