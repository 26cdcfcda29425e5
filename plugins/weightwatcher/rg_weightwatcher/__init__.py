"""WeightWatcher's per-layer metrics, as columns of fits.csv."""

import attrs

import rgcore

RG_API_VERSION = (1, 1)


@attrs.frozen(kw_only=True)
class WeightWatcher:
    """For weight-esd: WeightWatcher's norms, ranks, entropy and ERG gap, and the effective rank."""

    def build(self) -> rgcore.Metric:
        from . import metrics

        return metrics.WeightWatcher()


@attrs.frozen(kw_only=True)
class Traps:
    """For weight-esd: num_traps, mp_softrank and rand_distance, from one seeded shuffle."""

    def build(self) -> rgcore.Metric:
        from . import metrics

        shuffle = rgcore.choose("null", "builtin:shuffled-weights").build()
        return metrics.Traps(shuffle)


@rgcore.hookimpl
def rg_metrics() -> dict[str, type]:
    return {"weightwatcher": WeightWatcher, "traps": Traps}
