"""One of the ranks of test_recorder_ranks.py: python recorded_ranks.py RANK COUNT SCENARIO..."""

import datetime
import errno
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from recorded_jobs import CHEAP, batch, network, take_step, train, trained
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel

import rgcore
from rg_recorder.ranks import rendezvous
from rgcore.sources.source import Measurement

SPECTRA = ["weight-esd", "gradient-esd", {"use": "log-flow", "lag": 2}]
OPTIONS = CHEAP | {"every": 3, "spectra": SPECTRA}


def sharded(model, **options):
    for layer in (model[0], model):
        fully_shard(layer, **options)
    return model


def record(model, out, first=1, last=7, **options):
    with rgcore.Recorder(model, out, **OPTIONS | options) as recorder:
        train(recorder, model, first, last)
    assert recorder.error is None, recorder.error


def ddp(rank):
    """Every rank takes the same batch, so the mean gradient is that of one process to the bit."""
    with mock.patch.object(
        Measurement, "samples", autospec=True, side_effect=Measurement.samples
    ) as spy:
        record(nn.parallel.DistributedDataParallel(network()), "ddp")
    Path(f"share-{rank}").write_text(" ".join({x.args[0].matrix.name for x in spy.call_args_list}))


def fsdp(rank):
    record(sharded(network()), "fsdp")
    record(sharded(network()), "restarted", resume=True)
    record(sharded(trained(5)), "restarted", 6, resume=True)  # step 6 needs the capture of step 4


def mixed_precision(rank):
    model = sharded(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with rgcore.Recorder(model, f"mixed-{rank}", **OPTIONS) as recorder:  # the first folder counts
        take_step(model, 1)
        recorder.step(norm=nn.utils.clip_grad_norm_(model.parameters(), 1e9))
        right = model[2].weight.full_tensor().detach()
        with torch.no_grad():
            model(batch(0))  # which leaves a gathered copy of 16 bits in the root's layers
    assert model[2].weight.dtype == torch.bfloat16
    run = recorder.close()
    assert run.matrix("2.weight", 1).equal(right) and run.weights()["2.weight"].equal(right)
    assert run.path.name == "mixed-0" and run.metrics.norm[0] > 0


def fragments_of_masters(rank):
    """As DeepSpeed divides them: flat, with a cut through one parameter and none in the next."""
    fine, model = network(), network().bfloat16()
    for at, cuts in ((0, (0, 130, 500)), (2, (0, 425, 425)), (3, (0, 0, 255))):
        start, end = cuts[rank : rank + 2]
        fragment = SimpleNamespace(
            lp_fragment_address=SimpleNamespace(start=start, numel=end - start),
            hp_fragment=fine[at].weight.flatten()[start:end],
        )
        model[at].weight._hp_mapping = fragment if end > start else None
    optimizer = torch.optim.SGD(model.parameters())
    run = rgcore.Recorder(model, "fragments", optimizer=optimizer, **OPTIONS).close()
    assert all(run.matrix(f"{at}.weight", 0).equal(fine[at].weight) for at in (0, 2, 3))


def real_deepspeed(rank):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    for stage in (1, 2):
        model = network()
        config = {
            "train_micro_batch_size_per_gpu": len(batch(0)),
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage},
        }
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        with rgcore.Recorder(model, f"zero-{stage}", optimizer=engine, **OPTIONS) as recorder:
            for step in (1, 2, 3):
                engine.backward(engine(batch(step + rank).bfloat16()).square().mean())
                engine.step()
                recorder.step()
        run = recorder.close()
        for name in ("0.weight", "2.weight", "3.weight"):
            weight = model.get_parameter(name)
            master = safe_get_full_fp32_param(weight)
            assert run.matrix(name, 3).equal(master) and not master.equal(weight.float())


def schedule_free(rank):
    from schedulefree import AdamWScheduleFree

    model = sharded(network())
    optimizer = AdamWScheduleFree(model.parameters(), 0.03, foreach=False)
    optimizer.train()
    with rgcore.Recorder(model, "schedule-free", optimizer=optimizer, **OPTIONS) as recorder:
        for step in (1, 2, 3):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            optimizer.step()
            trained_at = model[2].weight.full_tensor().clone()
            recorder.step()
            assert model[2].weight.full_tensor().equal(trained_at)
    optimizer.eval()
    evaluated = model[2].weight.full_tensor()
    run = recorder.close()
    assert run.matrix("2.weight", 3).equal(evaluated)
    assert run.weights()["2.weight"].equal(evaluated)


def plain_slices(rank):
    """With the attributes of Megatron, fairscale, DeepSpeed and transformers."""
    for attributes, is_marked, is_whole in (
        ({}, True, False),
        ({"tp_world_size": 2}, True, False),
        ({"output_size_per_partition": 25, "out_features": 50}, False, False),
        ({"_hf_tp_plan": "colwise"}, False, False),
        ({"output_size_per_partition": 25, "output_size": 25}, True, True),
        ({"tp_size": 1}, True, True),
    ):
        model = network()
        vars(model[0]).update(attributes)
        model[0].weight.tensor_model_parallel = is_marked
        if is_whole:
            assert "0.weight" in set(rgcore.inspect(model, nulls=[]).fits.matrix)
            continue
        with pytest.raises(rgcore.InputError, match="0 holds one rank's slice"):
            rgcore.Recorder(model, "bad")
        with pytest.raises(rgcore.InputError, match="0 holds one rank's slice"):
            rgcore.inspect(model)


def failures(rank):
    full = OSError(errno.ENOSPC, "No space left on device")
    for culprit, target, error in (
        (0, "rgcore.base.journal.Journal.append", full),
        (1, "rgcore.analysis.pipeline.Pipeline.fit", ValueError("a bad fit")),
        (1, "rg_inspect.shards.Piece.to_send", ValueError("a bad shard")),
        (1, "rgcore.contracts.weights.Whole.read", ValueError("a bad layout")),
    ):
        model, out = sharded(network()), f"failed-{error.args[-1]}"
        with rgcore.Recorder(model, out, **OPTIONS) as recorder:
            with mock.patch(target if rank == culprit else "os.nice", side_effect=error):
                train(recorder, model, 1, 3)
            train(recorder, model, 4, 7)
        assert error.args[-1] in recorder.error, recorder.error
        assert model[2].weight.full_tensor().equal(trained(7)[2].weight)


def departure(rank):
    """One rank's own error ends its part, and the other is not left waiting."""
    with rgcore.Recorder(model := network(), "departed", **OPTIONS) as recorder:
        if rank:
            recorder.close(ValueError())
        else:
            train(recorder, model, 1, 3)
            assert "rank 1 has left" in recorder.error


def bad_arguments(rank):
    for out, options, cause in (
        ("ddp", {}, "already holds a run"),
        ("bad", {"matrices": "nothing" if rank else "*"}, "nothing matches"),
        ("bad", {"every": 1 + rank}, "different models or settings"),
    ):
        with pytest.raises(rgcore.InputError, match=cause):
            rgcore.Recorder(network(), out, **options)


def apart(rank):
    """Rank 0 alone; each rank with its own folder; and ranks that are no replicas."""
    model = nn.parallel.DistributedDataParallel(network())
    if rank == 0:
        with mock.patch.object(rendezvous, "WAIT_OF_RANK_ZERO", 0.1):
            record(model, "alone")
    else:
        for step in range(1, 8):
            take_step(model, step)
    distributed.barrier()
    record(network(), f"own-{rank}")
    distributed.barrier()
    record(trained(rank), "unlike")


def two_dimensions(rank):
    for out, names in (("hybrid", ("replicas", "shards")), ("tensor-parallel", ("shards", "tp"))):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 26), nn.Linear(26, 15))
        right = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if "tp" in names:
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh["tp"], plan)
        fully_shard(model, mesh=mesh["shards"] if "tp" in names else mesh)
        run = rgcore.Recorder(model, out, **CHEAP).close()
        torch.testing.assert_close(run.weights(), right, rtol=0, atol=0)


if __name__ == "__main__":
    own, count = map(int, sys.argv[1:3])
    store, limit = distributed.FileStore("store", count), datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", store=store, rank=own, world_size=count, timeout=limit)
    rendezvous.WAIT_OF_RANK_ZERO = rendezvous.WAIT_OF_OTHERS  # the machine may be loaded
    with mock.patch("rg_reports.page.draw", return_value=b"<svg/>"):
        for scenario in sys.argv[3:]:
            globals()[scenario](own)
            distributed.barrier()
    distributed.destroy_process_group()
