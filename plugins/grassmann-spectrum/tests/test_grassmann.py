import numpy as np
import pytest
import torch

import rgcore


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def compute(name, before, after):
    return rgcore.choose("spectrum", name).build().compute(rgcore.Pair.of(before, after))


@pytest.mark.parametrize("largest", [1e-3, 0.5, np.pi / 2])
def test_a_known_turn_and_stretch_are_told_apart(largest):
    angles = torch.linspace(0.1, 1, 8, dtype=torch.float64) * largest
    stretch = torch.linspace(0.01, 0.2, 8, dtype=torch.float64)
    axes = torch.linalg.qr(gaussian(20, 16, dtype=torch.float64)).Q.T
    turned = angles.cos()[:, None] * axes[:8] + angles.sin()[:, None] * axes[8:]
    core = gaussian(8, 8, seed=1, dtype=torch.float64)
    before, after = core @ axes[:8], (stretch / 2).exp()[:, None] * (core @ turned)
    np.testing.assert_allclose(
        np.sort(compute("grassmann-angles", before, after)), angles**2, rtol=1e-6
    )
    if largest < 1:  # a right angle leaves the alignment's sign open
        np.testing.assert_allclose(
            np.sort(compute("core-flow", before.T, after.T)), stretch, rtol=1e-6
        )


@pytest.mark.parametrize("name", ["grassmann-angles", "core-flow"])
def test_a_wide_16_bit_matrix_lacks_no_mode_by_chance(name):
    """Centred columns cost it one, whose direction is then only rounding."""
    before = gaussian(64, 256)
    after = before + 0.3 * gaussian(64, 256, seed=1)
    centred = ((w - w.mean(0)).bfloat16() for w in (before, after))
    assert getattr(compute(name, *centred), "status", "ok") == "rank-deficient"


def test_a_square_matrix_has_no_angles():
    assert (
        compute("grassmann-angles", gaussian(8, 8), gaussian(8, 8, seed=1)).status == "few-values"
    )
