import itertools
import math

import pytest
import torch
from click.testing import CliRunner

import rgcore.testing
from rgcore.cli import rg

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
    state = {"fc.weight": weight, "fc.weight_scale_inv": scales, "head.weight": other}
    assert "fp8:ROWS:COLUMNS" in rows(state).are({"head.weight": other}).skipped["fc.weight"]
    folder = saved(state, config={"quantization_config": {"weight_block_size": [32, 32]}})
    rows(folder).are({"head.weight": other, "fc.weight": by_blocks(weight, scales, 32, 32)})
    stated = rows(state, layouts={"fc.weight": "fp8:24:24"})
    stated.are({"head.weight": other, "fc.weight": by_blocks(weight, scales, 24, 24)})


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
        {"_weight_qdata": FP8, "_weight_scale": torch.float32},
        {"_weight_qdata": torch.int8, "_weight_scale": torch.bfloat16},
        {"_down_proj_qdata": torch.int8, "_down_proj_zero_point": torch.bfloat16},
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
    assert "no scales" in rows(folder).skipped["fc.weight"]


@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "new"}}])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, FP8])
@pytest.mark.parametrize("own", ["weight", "payload"])
def test_no_tensor_of_an_unknown_scheme_is_taken_for_a_weight(rows, saved, config, dtype, own):
    state = {f"fc.{own}": (9 * torch.rand(8, 12)).to(dtype), "fc.steps": torch.rand(8, 4)}
    other = {"head.weight": torch.randn(8, 12), "attn.in_proj_weight": torch.randn(24, 8)}
    skipped = rows(saved(state | other, config=config)).are(other).skipped
    assert "quantised" in skipped["fc.steps"]


def test_an_unknown_name_is_a_weight_unless_the_model_is_quantised(rows, saved):
    state = {"mixer.w": torch.randn(8, 12), "head.weight": torch.randn(8, 12)}
    rows(state | {"mixer.position_ids": torch.ones(4, 4, dtype=torch.int32)}).are(state)
    folder = saved(state, quantize_config={"bits": 4})
    assert rows(folder).names == ["head.weight"]
    rows(folder, layouts={"mixer.w": "linear"}).are(state)


def write_gguf(path, kind, data, **plain):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("blk.0.ffn_up_exps.weight", data, raw_dtype=kind)
    for own, tensor in plain.items():
        writer.add_tensor(f"blk.0.ffn_up_exps.{own}", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("encoding", ["NVFP4", "Q8_0", "F16"])
@pytest.mark.parametrize(("stack", "scales"), [((), 1), ((3,), 1), ((3,), 3)])
def test_a_gguf_weight_is_multiplied_by_its_scale(rows, tmp_path, encoding, stack, scales):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[encoding]
    if encoding == "NVFP4":  # which the library cannot write: four scales, then 64 codes
        data = torch.randint(0, 256, (*stack, 24, 36), dtype=torch.uint8)
        data[..., :4] = torch.randint(0x68, 0x7E, (*stack, 24, 4))
        data = data.numpy()
    else:
        data = gguf.quantize(torch.randn(*stack, 24, 64).numpy(), kind)
    scale = 1e-3 * (1 + torch.rand(scales))
    path = write_gguf(tmp_path / "m.gguf", kind, data, scale=scale, input_scale=9 * scale)
    weights = torch.from_numpy(gguf.dequantize(data, kind)) * scale[:, None, None]
    names = [f"{at}.weight" for at in range(3)] if stack else ["weight"]
    rows(path).are({f"blk.0.ffn_up_exps.{x}": w for x, w in zip(names, weights, strict=True)})


def test_a_gguf_weight_with_scales_of_another_shape_is_skipped(tmp_path):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q8_0
    data = gguf.quantize(torch.randn(24, 64).numpy(), kind)
    path = write_gguf(tmp_path / "m.gguf", kind, data, scale=torch.rand(24, 2))
    with pytest.raises(rgcore.InputError, match="scales of a kind that rg cannot undo"):
        rgcore.inspect(path)


def stored_as(encoding, weight, path):
    """Something to inspect, and the weights that it stands for."""
    if encoding.startswith("float8"):
        dtype = getattr(torch, encoding)
        scale = weight.abs().max() / torch.finfo(dtype).max
        quantised = (weight / scale).to(dtype)
        return {"fc.weight": quantised, "fc.weight_scale": scale}, quantised.float() * scale
    if encoding == "bfloat16":
        return {"fc.weight": weight.bfloat16()}, weight.bfloat16().float()
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[encoding.upper()]
    data = gguf.quantize(weight.numpy(), kind)
    decoded = torch.from_numpy(gguf.dequantize(data, kind))
    if encoding != "mxfp4":
        return write_gguf(path.with_suffix(".gguf"), kind, data), decoded
    # The same codes as gpt-oss packs them: neighbours share a byte.
    blocks = torch.from_numpy(data).reshape(len(weight), -1, 17)
    halves = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
    packed = halves[..., ::2] | halves[..., 1::2] << 4
    return {"fc.weight_blocks": packed, "fc.weight_scales": blocks[..., 0]}, decoded


def changes(tmp_path, encodings, before, after):
    """The rows that compare the two, and the share of their difference that is rounding."""
    first, decoded_before = stored_as(encodings[0], before, tmp_path / "step1")
    second, decoded_after = stored_as(encodings[1], after, tmp_path / "step2")
    run = rgcore.inspect(first, second, nulls=[], metrics=[], spectra=["update-esd", "log-flow"])
    error = math.hypot((decoded_before - before).norm(), (decoded_after - after).norm())
    return run.fits.set_index("spectrum"), error / float((decoded_after - decoded_before).norm())


@pytest.mark.parametrize(
    "encodings",
    [(x, x) for x in ("float8_e4m3fn", "float8_e5m2", "mxfp4", "MXFP4", "Q8_0", "Q5_0", "Q4_1")]
    + [("Q4_0", "F32"), ("F32", "Q4_0")],
    ids="-".join,
)
def test_quantisation_counts_as_rounding(tmp_path, encodings):
    weight = 0.02 * torch.randn(64, 128)
    update = 1e-4 * torch.randn(64, 2) @ torch.randn(2, 128)
    fits, share = changes(tmp_path, encodings, weight, weight + update)
    assert list(fits.status) == ["below-precision"] * 2
    assert fits.rounding_share["log-flow"] == pytest.approx(share, rel=0.25)


@pytest.mark.parametrize("encoding", ["Q8_0", "bfloat16"])
def test_a_large_update_has_no_modes_of_rounding(tmp_path, encoding):
    weight = torch.randn(128, 128)
    update = 0.1 * torch.randn(128, 12) @ torch.randn(12, 128)
    fits, _ = changes(tmp_path, (encoding, encoding), weight, weight + update)
    assert fits.n_values["update-esd"] == 12


def test_a_recording_of_quantised_weights_is_analysed_again_with_their_rounding(tmp_path):
    layer = torch.nn.Module()
    layer.register_buffer("weight", codes(16, 24))
    layer.register_buffer("weight_scale", torch.tensor(0.3))
    spectra = ["update-esd"]
    with rgcore.Recorder(layer, tmp_path / "run", every=1, spectra=spectra) as recorder:
        layer.weight.copy_(layer.weight.float() + torch.randn(16, 24))
        recorder.step()
    recorded = rgcore.open_run(tmp_path / "run").fits
    arguments = ["analyze", str(tmp_path / "run"), "--set", "analysis.max_rounding=0.02"]
    result = CliRunner().invoke(rg, arguments)
    assert result.exit_code == 0, result.output
    again = rgcore.open_run(tmp_path / "run").fits
    assert "10.00% is allowed" in again.reason.item()
    assert recorded.status.item() == again.status.item() == "below-precision"
    assert recorded.rounding_share.item() == again.rounding_share.item()


def test_an_encoding_of_unknown_precision_has_no_flow():
    def encoded(weight):
        read = weight.__getitem__
        return {"fc.weight": rgcore.StoredTensor((16, 24), "float32", read, encoding="new")}

    states = [encoded(torch.randn(16, 24)) for _ in range(2)]
    assert rgcore.inspect(*states, spectra=["log-flow"]).fits.status.item() == "below-precision"
