"""The ways in which models store their weight matrices. They take their turns in this order."""

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_layouts() -> dict[str, str]:
    return {
        "quantised": ".quantised:QuantisedLayout",
        "reparametrised": ".reparametrised:ReparametrisedLayout",
        "tables": ".tables:TablesLayout",
        "experts": ".experts:ExpertsLayout",
        "axes": ".axes:AxesLayout",
        "lora": ".lora:LoraLayout",
        "fused": ".fused:FusedLayout",
    }
