"""Each rank that differs runs."""

import pytest

import allocsim
from tests.support.notes import codes
from tests.support.programs import MiB
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

START = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
x = torch.ones(4, device="cuda")
"""
PIPELINE = """
shape = [1 << 20]
if rank > 0:
    dist.recv_object_list(shape, rank - 1)
y = torch.empty(shape[0], dtype=torch.uint8, device="cuda")
if rank < size - 1:
    dist.send_object_list([shape[0] * 128], rank + 1)
"""


def ranks_run(done):
    return [device["rank"] for device in done.to_dict()["devices"]]


def test_a_pipelines_stages_get_what_the_one_before_sent(run_script, folder):
    done, _ = run_script(START + PIPELINE, gpu="t4", gpus=3, output="trace", finds_need=False)
    assert (ranks_run(done), done.fits, done.result.worst.oom.requested) == (
        [2, 1, 0],
        False,
        16384 * MiB,
    )
    assert [path.name for path in done.traces] == ["trace", "trace.rank1", "trace.rank0"]
    assert not allocsim.replay(folder / "trace").fits


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        (
            "if rank == 0:\n    x.repeat(99)\ntorch.manual_seed(rank)\nx[rank::size].to(rank)"
            "\nwhere = f'cuda:{rank}'\nprint(f'{rank}', torch.ones(2, device=where))"
            "\nfrom tqdm import tqdm\nfor _ in tqdm([1], desc=f'{rank}'):\n    x.repeat(9)",
            [0, 7],
        ),
        ("if rank == size - 1:\n    x.repeat(1 << 24)", [7, 0]),
        ("if rank == 3:\n    x.repeat(1 << 24)", [3, 0, 7]),
    ],
    ids=["alike", "the last", "another"],
)
def test_ranks_between_the_first_and_the_last_run_only_if_the_code_may_differ(
    run_script, text, ranks
):
    done, _ = run_script(START + text, gpus=8)
    assert (ranks_run(done), done.fits, done.is_complete, done.not_reached) == (
        ranks,
        True,
        True,
        (),
    )


def test_ranks_that_read_their_own_files_all_run(run_script, folder):
    for rank, length in enumerate((1, 1 << 24, 1)):
        (folder / f"shard{rank}.json").write_text(f"[{length}]")
    reads = """
import json
with open(f"shard{rank}.json") as file:
    lengths = json.load(file)
for n in torch.utils.data.Subset(lengths, [0]):
    x.repeat(n)
"""
    assert ranks_run(run_script(START + reads, gpus=3)[0])[0] == 1


OWN_SHARES = {
    "accelerate": """
from accelerate import PartialState
with PartialState().split_between_processes([1, 1 << 24, 1]) as lengths:
    x.repeat(lengths[0])
""",
    "a stream": """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index, length in enumerate([1, 1 << 24, 1]):
            if index % size == rank:
                yield length
for n in Stream():
    x.repeat(n)
""",
}


@pytest.mark.parametrize("way", OWN_SHARES)
def test_ranks_that_take_their_own_share_all_run(run_script, way):
    pytest.importorskip("accelerate")
    assert ranks_run(run_script(START + OWN_SHARES[way], gpus=3)[0])[0] == 1


def test_a_rank_that_misses_the_first_ones_file_covers_only_a_part(run_script):
    text = """
import glob
open("data", "w").close() if rank == 0 else None
for _ in glob.glob("data"):
    x.requires_grad_().sum().backward(), torch.optim.SGD([x]).step()
"""
    done, _ = run_script(START + text, gpus=2)
    assert (done.status, done.virtual_run.partial_ranks) == (3, (1,))


def test_ranks_that_take_turns_all_run(run_script):
    turns = "for turn in range(3):\n    if turn % size == rank:\n        x.repeat(1 << 12 * turn)"
    done, _ = run_script(START + turns, gpus=4)
    assert (ranks_run(done)[0], done.result.worst.verdict.ranks) == (2, (0, 1, 2, 3))


def test_one_rank_can_be_asked_for(run_script):
    done, printed = run_script(START + "dist.all_reduce(x); print(rank, x.device)", gpus=8, rank=5)
    assert (ranks_run(done), printed) == ([5], ["5 cuda:5"])
    with pytest.raises(allocsim.InputError, match="from 0 to 7"):
        run_script(START, gpus=8, rank=8)


@pytest.mark.parametrize(("rank", "device"), [(0, 0), (21, 5)])
def test_a_large_job_has_nodes_of_eight(run_script, rank, device):
    program = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        x = torch.ones(1, device=int(os.environ["LOCAL_RANK"]))
        dist.all_reduce(x)
        print(x.item(), x.device, torch.cuda.device_count())
    """
    assert run_script(program, gpus=1024, rank=rank)[1] == [f"1024.0 cuda:{device} 8"]


def test_a_rank_that_fails_is_named(run_script):
    done, _ = run_script(START + "if rank == 1:\n    torch.load('missing')", gpus=2)
    assert (done.fits, done.is_complete, done.unknown_ranks) == (True, False, (1,))
    assert done.status == 3
    assert "verdict.unknown_ranks" in codes(done.summary)


def test_the_largest_batch_of_another_rank_is_ranks_run(run_script):
    program = """
data = [torch.zeros(2000 if index in (297, 301) else 8) for index in range(400)]
sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
optimizer = torch.optim.SGD([x])
for batch in torch.utils.data.DataLoader(data, 2, sampler=sampler, collate_fn=torch.cat):
    torch.ones(batch.numel() << 20, dtype=torch.uint8, device="cuda")
    optimizer.step()
"""
    done, _ = run_script(START + program, gpus=4)
    assert (ranks_run(done), done.result.worst.verdict.coverage) == ([0, 3], "whole")
    assert str(done.summary[-1]) == "Of its 4 ranks, 0 and 3 ran."
    assert done.result.worst.peak.allocated > 4000 * MiB


def test_a_rank_runs_again_for_an_object_from_a_later_one(run_script):
    program = """
size = [64 << 20 if rank else None]
dist.send_object_list(size, 0) if rank else dist.recv_object_list(size, 1)
torch.empty(size[0] >> rank, dtype=torch.uint8, device="cuda")
dist.scatter(x, [x, x] if rank == 0 else None)
"""
    done, _ = run_script(START + program, gpus=2)
    assert (ranks_run(done), done.fits, done.result.worst.peak.allocated >> 20) == (
        [0, 1],
        True,
        64,
    )


def test_an_interleaved_schedule_of_pipelining_runs_each_stage_once(run_script):
    program = """
from torch.distributed import pipelining
print("played")
layers = {index: torch.nn.Linear(64, 1 << 18 if index == 3 else 64) for index in (rank, rank + 2)}
stages = [pipelining.PipelineStage(m.cuda(), i, 4, x.device) for i, m in layers.items()]
schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_fn=lambda y, _: y.sum())
schedule.step(target=x) if rank else schedule.step(torch.ones(4, 64, device="cuda"))
"""
    done, printed = run_script(START + program, gpus=2)
    assert (ranks_run(done), done.is_complete, printed) == ([1, 0], True, ["played"] * 2)
    assert done.result.parts.sizes["weights"] >= 64 * MiB


def test_a_group_that_is_split_off_has_its_own_size(run_script):
    program = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
mesh = init_device_mesh("cuda", (1, 4, 1))
for group in (*mesh.get_all_groups(), dist.new_group([0]), dist.new_group([0, 1])):
    dist.all_reduce(torch.ones(4, device="cuda"), group=group)
"""
    done, _ = run_script(program, gpus=4)
    assert done.virtual_run.communicators == 2  # A group of one takes no memory.


@pytest.mark.parametrize(("gpu", "to_send", "for_all"), [("h100", 64, 2688), ("l4", 4, 168)])
def test_each_peer_of_a_send_or_a_receive_costs_memory_once(run_script, gpu, to_send, for_all):
    program = """
y = torch.ones(8, device="cuda")
dist.all_reduce(y)
free = torch.cuda.mem_get_info()[0]
for _ in range(2):
    dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])
    print(free - torch.cuda.mem_get_info()[0] >> 20)
dist.all_to_all_single(y.clone(), y)
print(free - torch.cuda.mem_get_info()[0] >> 20)
"""
    done, printed = run_script(START + program, gpu=gpu, gpus=8, rank=0)
    assert list(map(int, printed)) == [to_send, to_send, for_all]
    assert done.result.to_dict()["devices"][0]["context"]["nccl"] > for_all * MiB


def test_the_largest_and_the_sum_of_all_ranks_values_are_not_known(run_script):
    text = """
n = torch.tensor([rank + 1], device="cuda")
torch.distributed.all_reduce(n, torch.distributed.ReduceOp.MAX)
x.repeat(n.item())
torch.distributed.all_reduce(total := torch.tensor([rank + 1], device="cuda"))
x.repeat(total.item())
"""
    done, _ = run_script(START + text, gpus=2)
    assert (done.status, len(done.virtual_run.invented_choices)) == (3, 2)
