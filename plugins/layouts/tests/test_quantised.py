import itertools

import pytest
import torch

import rgcore.testing

FP8 = torch.float8_e4m3fn


def codes(*shape):
    return (30 * torch.randn(shape)).to(FP8)


def by_blocks(quantised, scales, height, width):
    result = quantised.double()
    for i, j in itertools.product(*map(range, scales.shape)):
        result[i * height : (i + 1) * height, j * width : (j + 1) * width] *= scales[i, j]
    return result


@pytest.mark.parametrize(
    ("key", "shape", "block"),
    [
        ("weight_scale", (), (40, 72)),
        ("scale_weight", (1,), (40, 72)),
        ("weight_scale", (40,), (1, 72)),
        ("weight_scale", (40, 1), (1, 72)),
        ("weight_scale", (1, 72), (40, 1)),
        ("weight_scale", (72,), (40, 1)),
        ("weight_scale_inv", (2, 3), (32, 32)),
        ("scale", (3, 5), (16, 16)),
    ],
)
def test_fp8_is_its_codes_times_its_scales(rows, saved, key, shape, block):
    weight, scales = codes(40, 72), torch.rand(shape) + 0.1
    grid = scales.reshape(-(-40 // block[0]), -1)
    state = {"fc.weight": weight, f"fc.{key}": scales, "fc.input_scale": torch.tensor(7.0)}
    right = {"fc.weight": by_blocks(weight, grid, *block)}
    assert rows(saved(state)).are(right).fits["dtype"].item() == "float8_e4m3fn"
    rgcore.testing.check("layout", "quantised", tensors=state, matrices=right)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_scales_that_are_powers_of_two(rows, saved, dtype):
    weight, exponents = codes(24, 64), torch.randint(120, 130, (24, 2), dtype=torch.uint8)
    folder = saved({"fc.weight": weight, "fc.weight_scale": exponents.view(dtype)})
    rows(folder).are({"fc.weight": by_blocks(weight, 2.0 ** (exponents.double() - 127), 1, 32)})


def test_a_block_size_that_the_shapes_leave_open_must_be_given(rows, saved):
    weight, scales, other = codes(48, 48), torch.rand(2, 2) + 0.1, torch.randn(8, 9)
    state = {"fc.weight": weight, "fc.weight_scale_inv": scales, "w": other}
    assert "fp8:ROWS:COLUMNS" in rows(state).are({"w": other}).skipped["fc.weight"]
    folder = saved(state, config={"quantization_config": {"weight_block_size": [32, 32]}})
    rows(folder).are({"w": other, "fc.weight": by_blocks(weight, scales, 32, 32)})
    stated = rows(state, layouts={"fc.weight": "fp8:24:24"})
    stated.are({"w": other, "fc.weight": by_blocks(weight, scales, 24, 24)})


@pytest.mark.parametrize("grid", [(3,), (3, 1, 1), (3, 64, 1), (3, 4, 2)])
def test_fp8_stacked_fused_experts(rows, saved, grid):
    stack, scales = codes(3, 64, 32), torch.rand(grid) + 0.1
    state = {"mlp.experts.gate_up_proj": stack, "mlp.experts.gate_up_proj_scale_inv": scales}
    right = {}
    for at, own in enumerate(scales.reshape(*grid, *[1] * (3 - len(grid)))):
        whole = by_blocks(stack[at], own, 64 // own.shape[0], 32 // own.shape[1])
        right[f"mlp.experts.gate_up_proj.{at}.gate"] = whole[:32]
        right[f"mlp.experts.gate_up_proj.{at}.up"] = whole[32:]
    rows(saved(state, config={"model_type": "qwen3_moe"}), split=True).are(right)


@pytest.mark.parametrize(
    "layer",
    [
        {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16},
        {"weight": torch.uint8, "weight.absmax": torch.float32, "weight.quant_map": torch.float32},
        {"weight_packed": torch.int32, "weight_scale": torch.bfloat16},
        {"weight": torch.uint8, "weight_scale": FP8, "weight_scale_2": torch.float32},
        {"weight": torch.int32, "scales": torch.float16, "biases": torch.float16},
        {"weight": torch.int8, "weight_scale": torch.float32},
        {"weight": FP8, "weight_scale": torch.float32, "weight_zero_point": FP8},
        {"weight": torch.bfloat16, "weight_scale": torch.float32},
    ],
)
def test_a_scheme_that_cannot_be_undone_is_skipped_whole(rows, layer):
    state = {f"fc.{key}": (9 * torch.rand(8, 12)).to(dtype) for key, dtype in layer.items()}
    other = {"head.weight": torch.randn(8, 12)}
    skipped = rows(state | other).are(other).skipped
    assert skipped.keys() == state.keys() and len(set(skipped.values())) == 1


def test_fp8_without_scales_is_a_row_only_in_a_model_that_has_none(rows, saved):
    state = {"fc.weight": codes(24, 400), "head.weight": torch.randn(8, 12)}
    assert rows(state).names == list(state)
    folder = saved(state, config={"quantization_config": {"quant_method": "fp8"}})
    assert "has no scales" in rows(folder).skipped["fc.weight"]
