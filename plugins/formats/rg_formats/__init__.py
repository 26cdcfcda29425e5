"""Readers of checkpoint files, folders and hub models."""

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_readers() -> dict[str, str]:
    return {
        "safetensors": ".readers:SafetensorsReader",
        "torch": ".readers:TorchReader",
        "numpy": ".readers:NumpyReader",
        "gguf": ".readers:GgufReader",
        "dcp": ".readers:DcpReader",
        "huggingface": ".huggingface:HuggingFaceReader",
    }
