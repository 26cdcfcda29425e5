"""What names, shapes and configs tell, with no live module to ask."""

import math

import pytest
import torch
from torch import nn, randn

import rgcore

OTHER = {"other.weight": torch.arange(24.0).reshape(4, 6).sin()}


def test_experts_in_either_orientation(rows):
    up, down = randn(2, 24, 16), randn(2, 16, 12)
    right = {f"h.1.experts.gate_up_proj.{at}": up[at] for at in range(2)}
    right |= {f"h.1.experts.down_proj.{at}": down[at] for at in range(2)}
    for first, second in ((up, down), (up.mT, down.mT)):
        state = {"h.1.experts.gate_up_proj": first, "h.1.experts.down_proj": second}
        found = rows(state | {"h.1.experts.down_proj_bias": randn(2, 16)}).are(right)
        assert "a bias" in found.skipped["h.1.experts.down_proj_bias"]
        assert set(found.fits.type) == {"experts.gate_up_proj", "experts.down_proj"}
        assert set(found.fits.block) == {1}


def test_experts_stored_one_by_one_share_a_type(rows):
    state = {f"h.3.mlp.experts.{at}.w1.weight": randn(6, 8) for at in range(2)}
    fits = rows(state).are(state).fits
    assert (set(fits.type), set(fits.block)) == ({"mlp.experts.w1"}, {3})


def test_one_expert_is_read_at_a_time(rows):
    stack, scales, sizes = (9 * randn(8, 32, 48)).to(torch.float8_e4m3fn), torch.rand(8, 2, 3), []

    def watched(tensor):
        def read(index):
            sizes.append(tensor[index].numel())
            return tensor[index]

        return rgcore.StoredTensor(tuple(tensor.shape), rgcore.dtype_name(tensor.dtype), read)

    state = {"experts.up_proj": watched(stack), "experts.up_proj_scale_inv": watched(scales)}
    state["blk.0.ffn_down_exps.weight"] = watched(randn(8, 48, 32))
    assert len(rows(state).names) == 16
    assert set(sizes) == {32 * 48, 2 * 3}


def test_flax_and_keras_kernels(rows):
    conv, dense, query, out = randn(3, 3, 4, 10), randn(6, 9), randn(8, 2, 3), randn(2, 3, 8)
    up, depthwise = randn(2, 2, 5, 7), randn(3, 3, 4, 2)
    state = {"Conv_0/kernel": conv, "dense/kernel:0": dense, "dw/depthwise_kernel": depthwise}
    state |= {"attn/query/kernel": query, "attn/query/bias": randn(2, 3), "attn/out/kernel": out}
    state |= {"conv2d_transpose/kernel": up, "conv2d_transpose/bias": randn(5)}
    found = rows(state | {"scanned/kernel": randn(4, 6, 9)})
    found.are(
        {
            "Conv_0/kernel": conv.permute(3, 2, 0, 1),
            "dense/kernel:0": dense.T,
            "dw/depthwise_kernel": depthwise.reshape(9, 8).T.reshape(8, 1, 3, 3),
            "attn/query/kernel": query.flatten(1).T,
            "attn/out/kernel": out.flatten(0, 1).T,
            "conv2d_transpose/kernel": up.permute(2, 3, 0, 1),
        }
    )
    assert "--layout" in found.skipped["scanned/kernel"]


@pytest.mark.parametrize(
    ("layer", "shape", "bias", "outputs"),
    [
        ("layer1.0.conv1", (6, 6, 3, 3), None, 0),
        ("features.0", (6, 4, 3, 3), None, 0),
        ("patch_embed.proj", (6, 3, 4, 4), None, 0),
        ("main.0", (6, 4, 4, 4), 6, 0),
        ("main.0", (6, 4, 4, 4), 4, 1),
        ("deconv1", (6, 4, 4, 4), None, 1),
        ("main.0", (6, 4, 4, 4), None, None),
        ("decoder.layers.3.conv", (6, 4, 8), None, None),
        ("upconv1", (6, 6, 3, 3), 6, None),
        ("heads", (4, 9, 65), None, None),
    ],
)
def test_a_convolution_is_a_row_only_if_its_outputs_can_be_told(rows, layer, shape, bias, outputs):
    name, weight = f"{layer}.weight", randn(shape)
    found = rows({name: weight} | ({f"{layer}.bias": randn(bias)} if bias else {}) | OTHER)
    if outputs is None:
        assert "--layout" in found.are(OTHER).skipped[name]
    else:
        found.are({name: weight.transpose(0, outputs)} | OTHER)


def convolution(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, bias=False, **options)


def transposed(inputs, outputs, kernel=3):
    return nn.ConvTranspose2d(inputs, outputs, kernel, 2, bias=False)


@pytest.mark.parametrize(
    ("layers", "doubted"),
    [
        ([transposed(8, 12), nn.BatchNorm2d(12), transposed(12, 6, 4), nn.BatchNorm2d(6)], []),
        ([convolution(4, 8), nn.BatchNorm2d(8), nn.ReLU(), convolution(8, 12)], []),
        ([convolution(4, 8), nn.ReLU(), convolution(8, 12), convolution(12, 12, groups=12)], []),
        ([nn.Conv2d(4, 8, 3), convolution(8, 8, groups=2), nn.BatchNorm2d(8)], []),
        ([nn.Conv2d(4, 8, 3), transposed(8, 12)], ["1.weight"]),
        ([nn.Conv2d(4, 8, 3), nn.ReLU(), transposed(8, 4)], ["2.weight"]),
        ([transposed(8, 12), nn.ReLU(), nn.Conv2d(12, 4, 3)], ["0.weight"]),
        ([nn.Conv2d(4, 8, 3), transposed(8, 8)], ["1.weight"]),
    ],
)
def test_a_sequence_in_a_file_is_read_as_it_is_live_or_the_doubt_is_stated(rows, layers, doubted):
    model = nn.Sequential(*layers)
    live = rows(model)
    file = rows(model.state_dict())
    assert [name for name, why in file.skipped.items() if "transposed" in why] == doubted
    for name in set(live.names) - set(doubted):
        assert torch.equal(file.values(name), live.values(name))


def test_a_list_of_parallel_convolutions_is_no_sequence(rows):
    state = {f"neck.convs.{at}.weight": randn(8, 6 * (at + 1), 3, 3) for at in range(3)}
    assert not rows(state).are(state).skipped


def test_tables_are_no_linear_maps_unless_stated(rows):
    state = {
        "pos_embed": randn(1, 9, 8),
        "cls_token": randn(1, 1, 8),
        "rope.cos_cached": randn(9, 8),
    }
    state |= {"attn.bias": torch.ones(1, 1, 9, 9).tril(), "attn.mask": torch.ones(9, 9).tril()}
    state |= {"relative_attention_bias.weight": randn(32, 4), "q_norm.weight": randn(4, 8)}
    skipped = rows(state | OTHER).are(OTHER).skipped
    assert all("not a linear map" in skipped[name] for name in state)
    stated = rows(state, layouts={"q_norm.*": "linear"})
    stated.are({"q_norm.weight": state["q_norm.weight"]})


def test_each_kind_can_be_stated(rows):
    x, flat = randn(4, 6, 12), randn(12, 5)
    for kind, right in {
        "conv": {"x": x},
        "conv-transposed": {"x": x.transpose(0, 1)},
        "conv-transposed:2": {"x": torch.cat([x[:2].transpose(0, 1), x[2:].transpose(0, 1)])},
        "kernel": {"x": x.permute(2, 1, 0)},
        "experts": {f"x.{at}": x[at] for at in range(4)},
        "experts-transposed,gate-up:1:1": {
            f"x.{at}.{part}": x[at].T[start::2]
            for at in range(4)
            for start, part in enumerate(("gate", "up"))
        },
    }.items():
        rows({"x": x}, layouts={"x": kind}).are(right)
    for kind, right in {
        "transposed": {"x": flat.T},
        "experts:2": {"x.0": flat[:6], "x.1": flat[6:]},
        "qkv": {"x.q": flat[:4], "x.k": flat[4:8], "x.v": flat[8:]},
        "qkv:4:1:1": {"x.q": flat[[0, 1, 2, 3, 6, 7, 8, 9]], "x.k": flat[4::6], "x.v": flat[5::6]},
        "up-gate": {"x.up": flat[:6], "x.gate": flat[6:]},
    }.items():
        rows({"x": flat}, layouts={"x": kind}).are(right)


@pytest.mark.parametrize(
    "kind", ["experts", "experts:5", "qkv:5:5:5", "qkv:a", "conv:2", "qkv:0:1:1"]
)
def test_a_stated_kind_that_does_not_fit_is_refused(rows, kind):
    with pytest.raises(rgcore.InputError, match=r"x \(12x5\) cannot|layout of x must"):
        rows({"x": randn(12, 5)}, layouts={"x": kind})


def test_grouped_heads_as_internlm_cuts_them(rows, saved):
    weight = randn(32, 16)
    config = {"model_type": "internlm2", "hidden_size": 16, "num_attention_heads": 4}
    folder = saved({"attention.wqkv.weight": weight}, config=config | {"num_key_value_heads": 2})
    groups = weight.reshape(2, 4, 4, 16)  # [key heads, 2 queries + k + v, head size, in]
    parts = {"q": groups[:, :2], "k": groups[:, 2], "v": groups[:, 3]}
    rows(folder).are({"attention.wqkv.weight": weight})
    right = {f"attention.wqkv.{key}.weight": x.reshape(-1, 16) for key, x in parts.items()}
    rows(folder, split=True).are(right)


def test_a_vision_transformer_is_split_without_a_config(rows):
    weight = randn(24, 8)
    state = {"blocks.0.attn.qkv.weight": weight, "cls_token": randn(1, 1, 8)}
    names = (f"blocks.0.attn.qkv.{part}.weight" for part in "qkv")
    found = rows(state, split=True).are(dict(zip(names, weight.chunk(3), strict=True)))
    assert list(found.fits.type) == ["attn.qkv.q", "attn.qkv.k", "attn.qkv.v"]


@pytest.mark.parametrize("config", [{}, {"model_type": "phi3", "hidden_size": 8, "n_head": "two"}])
def test_an_unknown_arrangement_stays_whole_and_is_listed(rows, saved, config):
    state = {"attn.qkv_proj.weight": randn(24, 8)}
    found = rows(saved(state, config=config), split=True).are(state)
    assert "stays whole" in found.skipped["attn.qkv_proj.weight"]


def test_lora_takes_its_scale_from_the_config_a_tensor_or_the_user(rows, saved):
    a, b = randn(4, 16), randn(12, 4)
    state = {"q.lora_A.weight": a, "q.lora_B.weight": b}
    config = {"peft_type": "LORA", "r": 9, "lora_alpha": 6, "rank_pattern": {"q": 4}}
    rows(saved(state, adapter_config=config)).are({"q.lora": 6 / 4 * b @ a})
    rows(saved(state, adapter_config=config | {"use_rslora": True})).are({"q.lora": 3 * b @ a})
    rows(state, layouts={"q.*": "lora:0.5"}).are({"q.lora": b @ a / 2})
    kohya = {"q.lora_down.weight": a, "q.lora_up.weight": b, "q.alpha": torch.tensor(math.pi)}
    rows(kohya).are({"q.lora": math.pi / 4 * b @ a})
    for unknown in (state | OTHER, saved(state | OTHER, adapter_config={"r": 8, "lora_alpha": 8})):
        assert "lora:SCALE" in rows(unknown).are(OTHER).skipped["q.lora_A.weight"]


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("pissa_niter_4", "PiSSA"),
        ("OLoRA", "OLoRA"),
        ("corda", "CorDA"),
        ("astra", "Astra"),
        ("loftq", "LoftQ"),
        ("lora_ga", "LoRA-GA"),
        ("newer", '"newer"'),
    ],
)
def test_an_adapter_that_may_hold_part_of_its_base_is_skipped(rows, saved, start, cause):
    a = randn(4, 16)
    b = randn(12, 4)
    config = {"r": 4, "lora_alpha": 4, "init_lora_weights": start}
    folder = saved({"q.lora_A.weight": a, "q.lora_B.weight": b} | OTHER, adapter_config=config)
    assert cause in rows(folder).are(OTHER).skipped["q.lora_A.weight"]
    rows(folder, layouts={"q.*": "lora:1"}).are({"q.lora": b @ a} | OTHER)


def test_lora_is_never_multiplied_out(rows):
    state = {"q.lora_A.weight": randn(3, 200_000), "q.lora_B.weight": randn(200_000, 3)}
    assert len(rows(state, layouts={"*": "lora:1"}).values("q.lora")) == 3


def test_adapters_of_different_ranks_have_no_flow():
    states = [{"q.lora_A.weight": randn(r, 9), "q.lora_B.weight": randn(8, r)} for r in (2, 3)]
    run = rgcore.inspect(*states, nulls=[], layouts={"*": "lora:1"})
    assert set(run.fits.spectrum) == {"weight-esd"} and "to compare" in run.skipped.reason.item()


def test_a_quantised_gguf_gives_its_experts_and_its_q_k_and_v(rows, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer, kind = gguf.GGUFWriter(tmp_path / "m.gguf", "phi3"), gguf.GGMLQuantizationType.Q8_0
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    decoded = []
    for name, shape in (("ffn_up_exps", (2, 12, 32)), ("attn_qkv", (64, 32))):
        codes = gguf.quantize(randn(shape).numpy(), kind)
        writer.add_tensor(f"blk.0.{name}.weight", codes, raw_dtype=kind)
        decoded.append(torch.from_numpy(gguf.dequantize(codes, kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    names = ("ffn_up_exps.0", "ffn_up_exps.1", "attn_qkv.q", "attn_qkv.k", "attn_qkv.v")
    parts = (*decoded[0], *decoded[1].split([32, 16, 16]))
    right = {f"blk.0.{name}.weight": x for name, x in zip(names, parts, strict=True)}
    assert set(rows(tmp_path / "m.gguf", split=True).are(right).fits["dtype"]) == {"Q8_0"}
