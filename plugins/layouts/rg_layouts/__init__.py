"""The ways in which models store their weight matrices. They take their turns in this order."""

import attrs

import rgcore

RG_API_VERSION = (1, 3)


@attrs.frozen
class Quantised:
    """FP8, MXFP4 and GGUF codes, times their scales. Other schemes are skipped whole."""

    def build(self) -> rgcore.Layout:
        from .quantised import QuantisedLayout

        return QuantisedLayout()


@attrs.frozen
class Reparametrised:
    """The weight that pruning, weight norm, spectral norm or `parametrize` computes."""

    def build(self) -> rgcore.Layout:
        from .reparametrised import ReparametrisedLayout

        return ReparametrisedLayout()


@attrs.frozen
class Tables:
    """Skips masks, tokens, biases and the like, which are no linear maps."""

    def build(self) -> rgcore.Layout:
        from .tables import TablesLayout

        return TablesLayout()


@attrs.frozen
class Experts:
    """One matrix for each expert of a stack."""

    def build(self) -> rgcore.Layout:
        from .experts import ExpertsLayout

        return ExpertsLayout()


@attrs.frozen
class Axes:
    """Puts the outputs first, in convolutions, Flax and Keras kernels and GPT-2's Conv1D."""

    def build(self) -> rgcore.Layout:
        from .axes import AxesLayout

        return AxesLayout()


@attrs.frozen
class Lora:
    """A LoRA adapter as its scaled product. Other tuners are skipped."""

    def build(self) -> rgcore.Layout:
        from .lora import LoraLayout

        return LoraLayout()


@attrs.frozen
class Fused:
    """With --split: q, k and v, and gate and up, as their own matrices."""

    def build(self) -> rgcore.Layout:
        from .fused import FusedLayout

        return FusedLayout()


@rgcore.hookimpl
def rg_layouts() -> dict[str, type]:
    return {
        "quantised": Quantised,
        "reparametrised": Reparametrised,
        "tables": Tables,
        "experts": Experts,
        "axes": Axes,
        "lora": Lora,
        "fused": Fused,
    }
