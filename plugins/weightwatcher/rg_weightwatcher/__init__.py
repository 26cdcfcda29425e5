"""WeightWatcher's per-layer metrics."""

RG_API_VERSION = (1, 1)
