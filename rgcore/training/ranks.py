"""The processes that share a run. Rank 0 leads: it alone evaluates, analyses and writes.

The other ranks follow. They wait at a barrier until the leader gives a `Command`, carry it out,
and wait again. The barrier is on the CPU, so that however long the leader evaluates or analyses,
no collective on a GPU can time out.
"""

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
CPU_TIMEOUT = datetime.timedelta(days=1)
# NCCL does not notice a death. But the ranks meet on the CPU before each step, so on the GPU they
# never wait for the leader's other work, and a long wait there means that a rank is gone.
GPU_TIMEOUT = datetime.timedelta(minutes=10)
_PEER_IS_GONE = re.compile(r"(closed|reset) by peer|Broken pipe|remote process exited", re.I)


class Command(enum.IntEnum):
    """What the leader has the other ranks do next."""

    END = 0
    STEP = 1
    COMPARE = 2  # their weights with its own


@attrs.define
class Ranks:
    """This process among the ranks. With one rank, no method talks to anything."""

    rank: int = 0
    world_size: int = 1
    followers_called: bool = False  # whether the leader has sent the others the spec to train
    group: Any = None  # for tensors on the model's device; the default group is on the CPU

    @classmethod
    @contextlib.contextmanager
    def from_environment(cls) -> Iterator["Ranks"]:
        """Join the ranks that torchrun's variables describe."""
        try:
            distributed.init_process_group("gloo", timeout=CPU_TIMEOUT)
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
        """This rank's device. Each rank on a machine takes a GPU of its own."""
        device = choose_device(name)
        if self.world_size == 1 or device.type == "cpu":
            return device
        if name not in ("auto", "cuda"):
            raise InputError(f'With several ranks, train.device cannot be "{name}".')
        return choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")

    def init_device_group(self, device: torch.device) -> None:
        """Make the process group for tensors on a GPU."""
        if self.world_size > 1 and device.type == "cuda":
            self.group = distributed.new_group(backend="nccl", timeout=GPU_TIMEOUT)

    def barrier(self, command: Command = Command.END, stop: bool = False) -> tuple[Command, bool]:
        """Wait for all ranks. Returns the leader's command, and whether any rank wants to stop."""
        if self.world_size == 1:
            return command, stop
        # The followers give END, which is 0, so the maximum is the leader's command.
        message = torch.tensor([command, stop])
        distributed.all_reduce(message, distributed.ReduceOp.MAX)
        return Command(int(message[0])), bool(message[1])

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value, on every rank."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, 0)
        return objects[0]

    def all_equal(self, value: Any) -> bool:
        """Whether every rank has given an equal value."""
        gathered = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(gathered, value)
        return all(each == value for each in gathered)

    def all_reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        """The sum or the maximum over the ranks. The given tensor is left as it is."""
        if self.world_size == 1:
            return tensor
        operations = {"sum": distributed.ReduceOp.SUM, "max": distributed.ReduceOp.MAX}
        group = None if tensor.is_cpu else self.group
        reduced = tensor.detach().clone()
        distributed.all_reduce(reduced, operations[how], group)
        return reduced
