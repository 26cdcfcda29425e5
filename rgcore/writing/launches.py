"""The recorder of each launch of a job that a framework runs."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from .recorder import Recorder

# A framework may not tell its callbacks of an exception, which leaves their recorder open.
_OPEN: weakref.WeakValueDictionary[Path, Recorder] = weakref.WeakValueDictionary()


def launch(
    model: nn.Module, out: Path, job: Mapping[str, Any], user: Mapping[str, Any]
) -> Recorder:
    """The user's keywords win over those that the job gives.

    A restart runs the same line again. So it continues the folder, whatever `overwrite` says.
    """
    options = {**job, **user}
    options["overwrite"] = bool(options.get("overwrite")) and not options["start"]
    options["resume"] = options.get("resume", True) and not options["overwrite"]
    if earlier := _OPEN.pop(out, None):
        earlier.close(SystemExit("the job was started again"))
    _OPEN[out] = recorder = Recorder(model, out, **options)
    return recorder
