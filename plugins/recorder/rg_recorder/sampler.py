"""The model's side of a recording: copies of its matrices, and their analysis."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import attrs
from torch import Tensor, nn

from rgcore import MatrixRef
from rgcore.seams.writer import GRADIENT, Analysed, Snapshot, tensor_names

from .fingerprints import Fingerprint
from .layer_inputs import INPUTS
from .planning import Plan
from .weights import device_of

# A sampler holds up to two sets of copies. After a restart, those from when the recorder was made
# have to wait until the job's first step shows which step they are of.
Moment = Literal["opening", "current"]


@attrs.frozen
class Findings:
    """What has been made of the weights of one step."""

    fingerprint: Fingerprint
    analysed: Analysed
    without_master: set[str]  # the 16-bit parameters for which none was found

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The findings of all matrices, from those of each rank's share."""
        analysed = Analysed()
        without_master: set[str] = set()
        for part in parts:
            analysed.results.extend(part.analysed.results)
            analysed.missing.update(part.analysed.missing)
            analysed.off_gpu.extend(part.analysed.off_gpu)
            without_master.update(part.without_master)
        fingerprint = Fingerprint.joined(part.fingerprint for part in parts)
        return cls(fingerprint, analysed, without_master)


class Sampler:
    """Takes copies with `copy`, and holds them until `sample` or `discard`."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._weights = plan.weights
        self._inputs = plan.inputs
        self._observer = plan.observer
        self._copies: dict[Moment, Snapshot] = {}

    def copy(self, moment: Moment, with_captures: bool, with_published: bool) -> Snapshot:
        """Copy the matrices to analyse. `with_captures` adds all that is to be stored.

        `with_published` adds the other tensors that the spectra read, such as the gradients.
        """
        observer = self._observer
        captured = observer.plan.captured if with_captures else []
        with self._weights.reading():
            copies = observer.copy_matrices([*captured, *observer.matrices])
            if with_published:
                matrices = observer.plan.analysed if with_captures else observer.matrices
                for tensor in sorted(observer.plan.published):
                    copies |= self._copy_published(tensor, matrices)
        self._copies[moment] = copies
        return copies

    def _copy_published(self, tensor: str, matrices: Sequence[MatrixRef]) -> Snapshot:
        """That tensor of each of the matrices that has one."""
        if tensor == GRADIENT:
            return self._observer.copy_gradients(matrices)
        inputs = INPUTS.fullmatch(tensor)
        buffers = {} if inputs else self._weights.with_state_as_gradient(tensor)

        copies: Snapshot = {}
        for matrix in matrices:
            if inputs:
                values = self._inputs.of(matrix.name, rows=int(inputs[1]))
            else:
                values = matrix.view.gradient(buffers)
            if values is not None:
                copies[matrix.published_as(tensor)] = self._observer.copy(values)
        return copies

    def fingerprint(self, moment: Moment) -> Fingerprint:
        copies = self._copies[moment]
        tensors = {name: copies[name] for name in tensor_names(self._observer.matrices)}
        return Fingerprint.of(tensors, len(tensor_names(self._observer.plan.analysed)))

    def keep(self, moment: Moment, step: int) -> None:
        """Keep those copies as the weights of `step`, for a later sample with a lag."""
        self._observer.keep(step, self._copies[moment])

    def sample(self, moment: Moment, step: int, analyse: bool) -> Findings:
        """Take those copies as the weights of `step`. Without `analyse`, they are only kept."""
        observer = self._observer
        observer.keep(step, self._copies[moment])
        analysed = observer.analyse(step, device_of(self._model)) if analyse else Analysed()
        observer.forget_unneeded(step)

        findings = Findings(self.fingerprint(moment), analysed, self._weights.without_master)
        del self._copies[moment]
        return findings

    def discard(self, moment: Moment) -> None:
        self._copies.pop(moment, None)

    def rewind(self, last: int) -> None:
        """Forget the kept steps after `last`."""
        self._observer.rewind(last)

    def restore(self, step: int, read: Callable[[list[str]], Snapshot]) -> None:
        """Get the weights of an earlier step through `read(names)`, unless they are still kept."""
        if step not in self._observer.kept:
            self._observer.keep(step, read(tensor_names(self._observer.matrices)))

    def state(self) -> dict[str, Tensor]:
        """The whole model's state dict."""
        with self._weights.reading() as will_move_back:
            return self._weights.state(copy=will_move_back)
