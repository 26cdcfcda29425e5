"""Tells rg's files by their content, in a comparison's folder that has no ledger to list them."""

import json
from collections.abc import Iterator
from pathlib import Path

from rgcore.seams.runs import files_of_report, holds

# Every comparison.json has these keys: of arms, or of models.
_KEYS_OF_ARMS = {"findings", "runs", "arms", "contrasts"}
_KEYS_OF_MODELS = {"findings", "models", "layers"}


def files_of_comparison(folder: Path) -> Iterator[str]:
    """The names of rg's files in the folder. There are none unless it holds a comparison."""
    try:
        keys = set(json.loads((folder / "comparison.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return
    if not (keys >= _KEYS_OF_ARMS or keys >= _KEYS_OF_MODELS):
        return

    yield "comparison.json"
    tables = keys - {"findings", "seeds"}
    for file in folder.glob("*.csv"):
        is_curves = file.stem == "curves" and holds(file, b"arm,spectrum,type,figure,step")
        is_findings = file.stem == "findings" and holds(file, b"kind,where,text")
        if file.stem in tables or is_curves or is_findings:
            yield file.name
    yield from files_of_report(folder)
