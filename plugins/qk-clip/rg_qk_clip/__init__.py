"""QK-clip, a bound on attention logits, for rg."""

import attrs

import rgcore
from rgcore import option

RG_API_VERSION = (1, 2)


@attrs.frozen(kw_only=True)
class QkClip:
    """Shrinks the query and key rows of each head whose largest logit passed a threshold."""

    threshold: float = option(100.0, "The largest attention logit that is left alone.", gt=0)
    skip: tuple[str, ...] = option((), "Attention modules, or globs, to leave unclipped.")
    log_every: int = option(10, "Steps between rows of qk_clip.csv.", ge=1)

    def build(self, model: rgcore.Model) -> rgcore.Intervention:
        from .intervention import Clipper  # torch loads here, not at discovery

        return Clipper(self, model)


@rgcore.hookimpl
def rg_interventions() -> dict[str, type]:
    return {"qk-clip": QkClip}
