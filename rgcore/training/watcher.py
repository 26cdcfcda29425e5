"""The place in the training loop for an application that looks at every step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class LoopWatcher:
    """Is told of each step on rank 0, and must change nothing. This base class does nothing."""

    def begin(self, step: int) -> None:
        """The run folder is open, and training is about to go on from this step."""

    def before_step(self, step: int) -> None:
        """The passes of this step come next."""

    def before_update(self, optimizer: Any, loss: Tensor, grad_norm: Tensor) -> None:
        """The gradients are ready and clipped. `grad_norm` is from before the clipping."""

    def after_step(self) -> None:
        """The optimizer and the interventions have moved the weights."""

    def see_scores(self, row: Mapping[str, Any]) -> None:
        """The latest step has been evaluated, and this is its row of metrics.csv."""

    def see_divergence(self) -> None:
        """The run is about to end, because a loss or a weight is not finite."""

    def close(self) -> None:
        """The loop has ended, perhaps with an error."""

    def state_dict(self) -> dict[str, Any]:
        """Its part of a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The state is empty if nothing watched the run when the checkpoint was made."""
