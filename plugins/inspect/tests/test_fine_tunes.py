"""`rg inspect BASE TUNED`: which matrices are compared, and what is said of their change."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import gaussian, rg

import rgcore

SHAPES = {"self_attn.q_proj": (32, 32), "self_attn.k_proj": (16, 32), "mlp.up_proj": (64, 32)}
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def model(seed=0):
    shapes = {f"model.layers.{i}.{kind}.weight": SHAPES[kind] for i in (0, 1) for kind in SHAPES}
    shapes[EMBEDDING] = (48, 32)
    return {
        name: gaussian(*shape, seed=100 * seed + index).float()
        for index, (name, shape) in enumerate(shapes.items())
    }


def low_rank(weights, rank, share, seed=7):
    """A change with `rank` equal singular values, whose norm is that share of the weights'."""
    left = torch.linalg.qr(gaussian(weights.shape[0], rank, seed=seed)).Q
    right = torch.linalg.qr(gaussian(weights.shape[1], rank, seed=seed + 1)).Q
    return (left @ right.T).float() * share * weights.norm() / rank**0.5


def fine_tune(base):
    return {name: w + low_rank(w, 3, 0.08 if name == UP else 0.02) for name, w in base.items()}


def inspect(*weights, **keys):
    return rgcore.inspect(*weights, spectra=["update-esd"], nulls=[], **keys)


def updates(run):
    return run.fits.query("spectrum == 'update-esd'").set_index("matrix")


def opening(run):
    return run.rows("findings")[0]["text"]


def test_the_report_opens_with_how_far_where_and_at_what_rank():
    base = model()
    run = inspect(base, fine_tune(base))
    assert run.rows("findings")[0]["where"] == UP
    assert opening(run).startswith(
        f"All 7 matrices moved, by a median of 2% of their norm, and most in {UP} (8%). "
        "The change has a median rank of 3,"
    )


@pytest.mark.parametrize("shape", [(40, 24), (24, 40), (400, 260), (260, 260)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rank_intruders_and_cosine_follow_their_formulas(shape, dtype):
    before = gaussian(*shape).float()
    after = before + low_rank(before, 4, 0.9) + 0.1 * gaussian(*shape, seed=3).float()
    row = updates(inspect({"w": before.to(dtype)}, {"w": after.to(dtype)})).loc["w"]

    old = before.to(dtype).double().numpy()
    new = after.to(dtype).double().numpy()
    held = np.cumsum(np.linalg.svd(new - old, compute_uv=False) ** 2)
    old_left = np.linalg.svd(old, full_matrices=False).U
    new_left = np.linalg.svd(new, full_matrices=False).U[:, :10]
    assert row.rank_90 == 1 + np.argmax(held >= 0.9 * held[-1])
    assert row.intruders == (np.abs(old_left.T @ new_left).max(0) < 0.5).sum() > 0
    assert row.cosine == pytest.approx(
        (old * new).sum() / np.linalg.norm(old) / np.linalg.norm(new)
    )


def test_a_change_that_is_noise_has_the_rank_that_is_stated_for_noise_and_no_intruders():
    before = gaussian(200, 300).float()
    run = inspect({"w": before}, {"w": before + 0.7 * gaussian(200, 300, seed=1).float()})
    row = updates(run).loc["w"]
    stated = int(opening(run).partition(", against ")[2].split()[0])
    assert abs(row.rank_90 - stated) <= 2
    assert row.intruders > 0 and "intruder" not in " ".join(run.table("findings").text)


@pytest.mark.parametrize("prefix", ["wrapper.model.", "backbone.", ""])
def test_another_prefix_and_a_new_head(prefix):
    base = model()
    tuned = {prefix + name.removeprefix("model."): w for name, w in fine_tune(base).items()}
    run = inspect(base, tuned | {"score.weight": gaussian(4, 32)})
    assert set(updates(run).index) == set(base)
    assert updates(run).relative_update[EMBEDDING] == pytest.approx(0.02, rel=1e-4)
    assert set(run.table("matches").stored_as) == set(tuned)
    assert "The second model adds score.weight." in list(run.table("findings").text)


@pytest.mark.parametrize("quick", [False, True])
def test_equal_unrelated_and_unlike_models_are_said_to_be_so(quick):
    def only_finding(other):
        (row,) = rgcore.inspect(model(), other, quick=quick, nulls=[]).rows("findings")
        assert row["kind"] == "nothing"
        return row["text"]

    assert "equal in every matrix" in only_finding(model())
    assert "uncorrelated in 7 of 7 shared matrices" in only_finding(model(seed=1))
    assert "no matrix in common" in only_finding({"other.weight": gaussian(20, 20)})


def test_tails_are_said_to_change_only_between_related_models():
    def kinds(start):
        tail = (
            gaussian(256, 256, seed=1) * torch.arange(1, 257) ** -0.7 @ gaussian(256, 256, seed=2)
        )
        later = {"w.weight": gaussian(256, 256) + tail / tail.std()}
        return set(rgcore.inspect({"w.weight": start}, later, quick=True).table("findings").kind)

    assert "steps" in kinds(gaussian(256, 256))
    assert "steps" not in kinds(gaussian(256, 256, seed=3))


def test_a_layer_that_was_made_anew_is_not_what_moved_most():
    base = model()
    run = inspect(base, fine_tune(base) | {EMBEDDING: model(seed=1)[EMBEDDING]})
    assert opening(run).startswith("6 of 7 matrices moved") and f"most in {UP}" in opening(run)
    assert f"has unrelated weights in {EMBEDDING}" in " ".join(run.table("findings").text)


def test_a_16_bit_copy_differs_by_its_rounding():
    base = model()
    run = inspect(base, {name: w.bfloat16() for name, w in base.items()})
    assert opening(run).endswith(
        "The error of rounding to bfloat16 is enough to explain the change."
    )


def save_adapter(folder, layer="model.layers.1.mlp.up_proj", size=1e-3, **config):
    """As PEFT saves one of rank 2. Returns its change to the layer."""
    a = gaussian(2, 32, seed=1).float()
    b = size * gaussian(64, 2, seed=2).float()
    Path(folder).mkdir()
    stem = f"base_model.model.{layer}"
    halves = {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    head = {"base_model.model.score.weight": gaussian(4, 32).float()}
    save_file(halves | head, f"{folder}/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, **config}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return 2 * b.double() @ a.double()


def test_an_adapter_is_added_to_a_16_bit_base_and_its_change_is_exact():
    base = {name: w.bfloat16() for name, w in model().items()}
    change = save_adapter("adapter")  # which is about as large as the base's rounding
    run = inspect(base, "adapter")
    expected = torch.linalg.svdvals(change)[:2].flip(0).square().numpy()
    assert run.spectrum(UP, "update-esd") == pytest.approx(expected, rel=1e-3)
    assert opening(run).startswith(f"Of 7 matrices, {UP} moved")
    assert "has a rank of 2," in opening(run)
    assert "adds base_model.model.score.weight" in " ".join(run.table("findings").text)


def test_each_of_several_adapters_is_added_to_the_base():
    base = model()
    first = save_adapter("first", size=0.01)
    second = save_adapter("second", size=0.03)
    health = rgcore.inspect(base, "first", "second", quick=True).health
    last = health.query("step == 2").set_index("matrix").loc[UP]
    assert last.norm == pytest.approx((base[UP] + second).norm().item())
    expected = (second - first).norm() / (base[UP] + first).norm()
    assert last.update_ratio == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": "model.layers.7.mlp.up_proj"}, "Is that its base model"),
        ({"layer": "model.layers.1.self_attn.q_proj"}, "Is that its base model"),
        ({"use_dora": True}, "not plain LoRA"),
        ({"init_lora_weights": "pissa"}, "PiSSA"),
    ],
)
def test_an_adapter_that_cannot_be_added_is_refused(settings, message):
    save_adapter("adapter", **settings)
    with pytest.raises(rgcore.InputError, match=message):
        inspect(model(), "adapter")


def test_an_adapter_before_its_base_is_refused_with_the_right_order():
    save_adapter("adapter")
    with pytest.raises(rgcore.InputError, match="rg inspect BASE ADAPTER"):
        inspect("adapter", model())


def test_the_findings_come_first_and_vectors_are_only_counted():
    save_file(model() | {"model.norm.weight": torch.ones(32)}, "model.safetensors")
    lines = rg("inspect", "model.safetensors", "--quick").output.strip().splitlines()
    assert lines[0].startswith("- ")
    assert "are skipped (1)" in lines[-1]
    assert "model.norm.weight" in rg("inspect", "model.safetensors", "--quick", "--all").stderr


def save_gguf(path, weights, reorder=True, kind="F32"):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(4)
    writer.add_embedding_length(32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    stored_type = gguf.GGMLQuantizationType[kind]
    for name, matrix in weights.items():
        if reorder and "self_attn" in name:  # in each head of 8, row i goes beside row i + 4
            heads = range(0, len(matrix), 8)
            matrix = matrix[[head + row for head in heads for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        codes = gguf.quantize(matrix.numpy(), stored_type)
        writer.add_tensor(names.get_name(name, [".weight"]), codes, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("reorder", [True, False])
def test_a_gguf_copy_equals_its_source_in_either_order(reorder):
    save_gguf("copy.gguf", model(), reorder)
    for pair in ((model(), "copy.gguf"), ("copy.gguf", model())):
        assert "equal in every matrix that they share (7)" in opening(inspect(*pair))


@pytest.mark.parametrize("quick", [False, True])
def test_a_quantised_copy_differs_by_its_quantisation_error(quick):
    save_gguf("copy.gguf", model(), kind="Q4_0")
    run = rgcore.inspect(model(), "copy.gguf", quick=quick, nulls=[])
    assert run.health.query("step == 1").update_ratio.between(0.07, 0.1).all()
    assert opening(run).endswith("The error of quantising to Q4_0 is enough to explain the change.")


def test_rounding_in_most_matrices_does_not_explain_away_a_real_change():
    base = model()
    merged = base | {UP: base[UP] + low_rank(base[UP], 2, 0.3)}
    run = inspect(base, {name: w.bfloat16() for name, w in merged.items()})
    assert opening(run).startswith(f"Of 7 matrices, {UP} moved by 30% of its norm.")
    assert "has a rank of 2," in opening(run)
    assert opening(run).endswith("rounding to bfloat16 explains the difference in 6 more.")


@pytest.mark.parametrize(
    ("fill", "event"), [(0.0, "in place of the zeros of"), (np.nan, "no NaN or infinity left in")]
)
def test_a_matrix_that_had_no_norm_is_not_counted_as_unmoved(fill, event):
    base = model()
    start = base | {UP: torch.full_like(base[UP], fill)}
    moved, other, *_ = rgcore.inspect(start, fine_tune(base), quick=True).rows("findings")
    assert moved["text"].startswith("All 6 matrices whose change can be measured moved")
    assert other["text"].endswith(f"{event} {UP}.")


def test_a_quick_look_finds_two_matrices_of_zeros_equal():
    weights = model() | {UP: torch.zeros(64, 32)}
    run = rgcore.inspect(weights, weights, quick=True)
    assert "equal in every matrix that they share (7)" in opening(run)


def test_nothing_is_claimed_of_matrices_that_were_not_selected():
    base = model()
    run = rgcore.inspect(base, base | {UP: 2 * base[UP]}, matrices=["*q_proj*"], quick=True)
    assert "equal in every selected matrix that they share (2)" in opening(run)


def test_models_that_share_some_weights_are_not_called_separately_made():
    base = model()
    run = rgcore.inspect(base, model(seed=1) | {UP: base[UP]}, quick=True)
    assert "separately" not in opening(run)
    assert opening(run).endswith("They are alike in 1.")


def test_the_matrix_that_a_fine_tune_broke_is_named():
    base = model()
    run = rgcore.inspect(base, base | {UP: base[UP] * np.nan}, spectra=["weight-esd"], nulls=[])
    assert UP in opening(run)
