"""What a recording tells its user about its own gaps, in the terminal and in events.csv."""

from collections.abc import Sequence

from torch import nn

from rgcore.seams.writer import RunWriter

from .sampler import Findings
from .weights import AddedParameters


class Notices:
    """Says each thing once in a launch."""

    def __init__(self, writer: RunWriter, model: nn.Module) -> None:
        self._writer = writer
        self._added = AddedParameters(model)
        self._announced: set[str] = set()  # events
        self._listed: set[str] = set()  # added tensors

    def announce_once(self, step: int, event: str, message: str) -> None:
        if event not in self._announced:
            self._announced.add(event)
            self._writer.log.announce(step, event, message)

    def list_added(self, step: int) -> None:
        """Name the tensors that the model has gained since the recorder was made."""
        new = [name for name in self._added.names() if name not in self._listed]
        if not new:
            return
        self._listed.update(new)
        reason = "it was added to the model after the recording had begun"
        for name in new:
            self._writer.log.add("skipped", {"step": step, "tensor": name, "reason": reason})
        message = f"The model has gained {_some(new)}, which this recording leaves out."
        self._writer.log.announce(step, "added", message)

    def announce_gaps(self, step: int, findings: Findings) -> None:
        """Say what a sample lacks, or had to do otherwise."""
        missing = sorted(findings.analysed.missing)
        if missing:
            message = (
                f"rg cannot compute the {' or '.join(missing)} spectrum here, because it has not "
                "kept the earlier weights. This is normal at an alert, after skipped steps, and "
                "after a restart without captures. To avoid it at the job's end, pass last_step=."
            )
            self.announce_once(step, "no-earlier-step", message)

        coarse = sorted(findings.without_master)
        if coarse and step != 0:  # an optimizer makes its state at its first step
            message = f"No float32 master was found for {_some(coarse)}; 16 bits are recorded."
            self.announce_once(step, "no-master", message)

        off_gpu = findings.analysed.off_gpu
        if off_gpu:
            message = (
                f"The job leaves too little of its GPU's memory to analyse {_some(off_gpu)} there. "
                "Such matrices are analysed on the CPU, which takes longer."
            )
            self.announce_once(step, "gpu-memory", message)


def _some(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1:,} more"
