"""Models in Hugging Face's layout, in a folder or on the hub."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
from torch import Tensor

from rgcore import Checkpoint, Reader, note

from .hub import fetch_models
from .model_folders import INDEX, has_numbered_series, main_file, open_weights
from .readers import SafetensorsReader
from .sidecars import CONFIGS


class HuggingFaceReader(Reader):
    """Folders of transformers, PEFT and Trainer; with the "hub" extra, models on the hub.

    It reads the file that transformers would load, whatever else is in the folder.
    """

    rank = 10

    def claims(self, path: Path) -> bool:
        if not path.is_dir():
            return path.name.lower().endswith(INDEX) and path.is_file()

        main = main_file(path)
        if not main:
            return False
        if main.name.endswith(INDEX) or any((path / name).is_file() for name in CONFIGS):
            return True
        # With nothing to say that it is one model, model.pt may be the last of a series.
        return not has_numbered_series(path)

    def open(self, path: Path) -> Checkpoint:
        if not path.is_dir():
            return open_weights(path)
        main = main_file(path)
        assert main
        if not main.name.startswith("adapter_") and any(path.glob("adapter_model.*")):
            note(f"{path} holds a model and an adapter. Read: {main.name}, without the adapter.")
        checkpoint = open_weights(main)

        # Without a config, nothing says that the file is all that the folder stands for.
        has_config = len(checkpoint.config) > 1  # "format" is always there
        return attrs.evolve(checkpoint, label=str(path)) if has_config else checkpoint

    def fetch(self, name: str) -> Sequence[Checkpoint]:
        return fetch_models(name)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        stem.mkdir()
        shard = SafetensorsReader().write_sample(stem / "model-00001-of-00001", tensors)
        index = {"weight_map": dict.fromkeys(tensors, shard.name)}
        (stem / "model.safetensors.index.json").write_text(json.dumps(index))
        return stem
