"""QK-clip, a bound on attention logits, for rg."""

RG_API_VERSION = (1, 2)
