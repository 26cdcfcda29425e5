"""Fixed tables are known by their numbers, and no real weight is mistaken for one."""

import math

import torch
from torch import nn

import rgcore

SEEDED = torch.Generator().manual_seed(0)
NOISE = torch.randn(16, 16, generator=SEEDED)
CAUSAL = torch.ones(16, 16).tril()
POSITIONS = torch.arange(16.0)
ANGLES = POSITIONS[:, None] / 100 ** (POSITIONS[:8] / 8)
OTHER = {"proj.weight": torch.randn(8, 12, generator=SEEDED)}
TABLES = {
    "causal": CAUSAL,
    "window": CAUSAL.triu(-3).bfloat16(),
    "additive": CAUSAL.log(),
    "large": -1e4 * (1 - CAUSAL),
    "blocks": torch.block_diag(*torch.ones(4, 4, 4)),
    "kept": (NOISE[:8] > 0).float(),
    "distances": -(POSITIONS - POSITIONS[:, None]).abs(),
    "waves": torch.stack([ANGLES.sin(), ANGLES.cos()], -1).flatten(1).half(),
}
WEIGHTS = {
    "ternary": NOISE.round().clamp(-1, 1),
    "signs": NOISE.sign(),
    "pruned": NOISE * (NOISE.abs() > 1.5),
    "triangular": NOISE.tril(),
    "first rows pruned": NOISE * (POSITIONS[:, None] > 2),
    "zero": torch.zeros(16, 16),
    "constant": torch.ones(16, 16),
    "identity": torch.eye(16),
    "wide identity": torch.eye(8, 16),
    "permutation": torch.eye(16).roll(3, 0),
    "diverged": torch.full((16, 16), math.nan),
}


def test_a_table_is_skipped_under_any_name(rows, saved):
    tables = {f"attn.{name}": table for name, table in TABLES.items()}
    tables["attn.order.weight"] = CAUSAL.clone()
    skipped = rows(saved(tables | OTHER)).are(OTHER).skipped
    assert all("its numbers are those of" in skipped[name] for name in tables)


def test_real_weights_are_kept_under_any_name(rows):
    state = {f"{name}.{own}": x.clone() for name, x in WEIGHTS.items() for own in ("weight", "w")}
    state["binary.weight"] = (NOISE > 0).float()
    assert rows(state).names == list(state)


def test_a_table_that_is_stated_or_alone_is_analysed(rows):
    state = {"attn.causal": CAUSAL}
    rows(state).are(state)
    rows(state | OTHER, layouts={"attn.*": "linear"}).are(state | OTHER)


def test_a_weight_that_starts_as_a_mask_is_kept(rows):
    states = [{"mix.w": CAUSAL + step * NOISE} | OTHER for step in range(2)]
    fits = rgcore.inspect(*states, nulls=[], spectra=["weight-esd"]).fits
    assert list(fits.step[fits.matrix == "mix.w"]) == [0, 1]
    model = nn.ParameterDict({"w": CAUSAL.clone(), "other": NOISE.clone()})
    assert sorted(rows(model).names) == ["other", "w"]
    assert rows(model.requires_grad_(False)).names == ["other"]
