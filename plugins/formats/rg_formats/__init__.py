"""Readers of checkpoint files, folders and hub models."""

import attrs

import rgcore

RG_API_VERSION = (1, 3)


@attrs.frozen
class Safetensors:
    """.safetensors files: one, numbered shards, or the files of a distributed save's ranks."""

    def build(self) -> rgcore.Reader:
        from .readers import SafetensorsReader

        return SafetensorsReader()


@attrs.frozen
class Torch:
    """What torch.save wrote, Lightning's .ckpt too. No code in the file runs."""

    def build(self) -> rgcore.Reader:
        from .readers import TorchReader

        return TorchReader()


@attrs.frozen
class Numpy:
    """.npy and .npz files."""

    def build(self) -> rgcore.Reader:
        from .readers import NumpyReader

        return NumpyReader()


@attrs.frozen
class Gguf:
    """GGUF files, whole or split, dequantised. Needs the "gguf" extra."""

    def build(self) -> rgcore.Reader:
        from .readers import GgufReader

        return GgufReader()


@attrs.frozen
class Dcp:
    """Folders that torch.distributed.checkpoint wrote, with the ranks' parts put together."""

    def build(self) -> rgcore.Reader:
        from .readers import DcpReader

        return DcpReader()


@attrs.frozen
class HuggingFace:
    """Folders of transformers, PEFT and Trainer; with the "hub" extra, models on the hub."""

    def build(self) -> rgcore.Reader:
        from .huggingface import HuggingFaceReader

        return HuggingFaceReader()


@rgcore.hookimpl
def rg_readers() -> dict[str, type]:
    return {
        "safetensors": Safetensors,
        "torch": Torch,
        "numpy": Numpy,
        "gguf": Gguf,
        "dcp": Dcp,
        "huggingface": HuggingFace,
    }
