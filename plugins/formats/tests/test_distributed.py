"""What several ranks save is one checkpoint."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import rgcore
from rgcore import InputError

TWO_RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
mesh = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 33), nn.Linear(33, 24), nn.Linear(24, 1))
fully_shard(model, mesh=mesh)
optimizer, truth = torch.optim.AdamW(model.parameters(), lr=0.1), {}
for step in (9, 10):
    model(torch.randn(8, 20)).square().mean().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    for name, placement in (("columns", Shard(1)), ("copied", Replicate())):
        weights[f"{name}.weight"] = distribute_tensor(torch.randn(16, 25), mesh, [placement])
    truth[step] = {name: x.full_tensor().clone() for name, x in weights.items()}
    state = {"model": weights, "optimizer": moments, "train_state": {"step": step}}
    dcp.save(state, checkpoint_id=f"dcp/save{20 - step}")
    writer = dcp.HuggingFaceStorageWriter(f"hf/step-{step}", save_distributed=True)
    dcp.save(weights, storage_writer=writer)
dcp.save(weights, checkpoint_id="apart", use_collectives=False)
writer = dcp.HuggingFaceStorageWriter("joined", save_distributed=True, enable_consolidation=True)
dcp.save(weights, storage_writer=writer)
torch.save(weights, f"model_world_size_2_rank_{rank}.pt")
if rank == 0:
    torch.save(truth, "truth.pt")
dist.destroy_process_group()
"""


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.slow
def test_a_two_rank_fsdp2_save(reader, holds, rows_equal):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [subprocess.Popen([sys.executable, "-c", TWO_RANKS, x], env=loopback) for x in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    truth = torch.load("truth.pt")
    names = ("0.weight", "1.weight", "columns.weight", "copied.weight")
    matrices = {step: {name: state[name] for name in names} for step, state in truth.items()}
    for folder in ("dcp", "hf"):
        rows_equal(folder, matrices)
    rank_files = sorted(Path("hf/step-10").glob("*.safetensors"))
    for source in ("dcp/save10/__1_0.distcp", rank_files, rank_files[1]):
        rows_equal(source, {10: matrices[10]})
    rows_equal(sorted(Path().glob("model_world*")), {0: matrices[10]})

    places = {"dcp/save10": "dcp", "apart": "dcp", "joined": "huggingface"}
    places |= {"hf/step-10": "huggingface", "model_world_size_2_rank_1.pt": "torch"}
    for place, name in places.items():
        holds(found := reader(name).open(Path(place)), truth[10])
        for index in ((slice(3, 19, 3),), (-1,), (slice(None), slice(11, None, 2)), (2, 13)):
            for key in names:
                assert torch.equal(found.tensors[key].read(index), truth[10][key][index])

    Path("model_world_size_2_rank_1.pt").unlink()
    alone = reader("torch").open(Path("model_world_size_2_rank_0.pt")).tensors
    assert "one rank's part" in alone["0.weight"].problem and not alone["copied.weight"].problem
    Path("dcp/save10/__1_0.distcp").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of its shards: __1_0\.distcp"):
        rgcore.inspect("dcp")


def test_rank_files_must_tile_each_tensor(reader, holds):
    def save(rank, first, last):
        places = {"DCP_SHARDING_INFO": f'{{"w": {{"saved_offsets": [{first}, 0]}}}}'}
        path = Path(f"shard-0000{rank}-model-00001-of-00001.safetensors")
        save_file({"w": weight[first:last]}, path, places)
        return path

    weight = torch.randn(9, 4)
    files = [save(1, 0, 3), save(2, 3, 7), save(3, 7, 9)]
    holds(found := reader("safetensors").open(files[1]), {"w": weight})
    assert list(found.files) == files
    assert torch.equal(found.tensors["w"].read((slice(1, 9, 3), 2)), weight[1:9:3, 2])
    save(2, 2, 6)  # as many rows in all, but one twice
    with pytest.raises(InputError, match="do not make up a whole tensor"):
        reader("safetensors").open(files[0]).tensors["w"].read(())
    files[1].unlink()
    with pytest.raises(InputError, match="do not make up a whole tensor"):
        reader("safetensors").open(files[0])


def test_metadata_runs_no_code_and_names_no_file_outside(state, reader, holds):
    folder = reader("dcp").write_sample(Path("save"), state)
    metadata = pickle.loads((index := folder / ".metadata").read_bytes())
    metadata.storage_meta = Payload()
    index.write_bytes(pickle.dumps(metadata))
    holds(reader("dcp").open(folder), state)
    assert not Path("ran").exists()
    for place in metadata.storage_data.values():
        place.relative_path = "../save/__0_0.distcp"
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match="not a file in its folder"):
        rgcore.inspect(folder)
    index.unlink()
    with pytest.raises(InputError, match=r"has no \.metadata"):
        rgcore.inspect(folder)


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "mp_rank_0{}/model_optim_rng.pt"])
def test_slices_that_cannot_be_joined_are_refused(name, state, reader, holds):
    first, second = (Path(name.format(rank)) for rank in (0, 1))
    for path in (first, second):
        path.parent.mkdir(exist_ok=True)
    torch.save(state, first)
    holds(reader("torch").open(first), state)
    torch.save(state, second)
    with pytest.raises(InputError, match="one rank's slice"):
        rgcore.inspect(first, second)


@pytest.mark.slow
def test_a_save_in_safetensors_blocks_is_named_as_such(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(8, 9)}, storage_writer=writer, no_dist=True)
    with pytest.raises(rgcore.InputError, match="serialization_format=SAFETENSORS"):
        rgcore.inspect(tmp_path)
