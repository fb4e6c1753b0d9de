"""Each rank runs."""

import pytest

import allocsim
from allocsim.reports.run import other_gpus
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


def test_a_middle_rank_runs_however_it_comes_by_its_share(run_script, folder):
    for rank, length in enumerate((1, 1, 1 << 24, 1)):
        (folder / f"cuda:{rank}").write_text(str(length))
    done, _ = run_script(START + "x.repeat(int(open(str(x.device)).read()))", gpus=4)
    assert (ranks_run(done), done.status, done.is_complete) == ([2, 0, 1, 3], 0, True)
    assert codes(done.summary)[-1] == "verdict.all_ranks"
    assert [line.partition(":")[0] for line in other_gpus(done)] == ["Each of 0, 1, 3"]


def test_of_too_many_ranks_the_rest_are_unknown(run_script):
    program = START.replace("set_device(rank)", "set_device(rank % 8)")
    done, _ = run_script(program, gpus=1 << 16)
    assert (ranks_run(done), done.fits, done.status) == ([0, 65535], True, 3)
    assert done.unknown_ranks == tuple(range(1, 65535))


def test_with_no_time_limit_every_rank_runs(run_script, monkeypatch):
    monkeypatch.setattr("allocsim.launch.virtual.ranks.MOST_RANKS", 2)
    done, _ = run_script(START, gpus=3, time_limit=0)
    assert (ranks_run(done), done.status) == ([0, 1, 2], 0)


def test_a_rank_without_steps_beside_one_that_trains_covers_only_a_part(run_script):
    text = "rank or (x.requires_grad_().sum().backward(), torch.optim.SGD([x]).step())"
    done, _ = run_script(START + text, gpus=2)
    assert (done.status, done.virtual_run.partial_ranks) == (3, (1,))


def test_a_file_is_there_for_the_others_from_the_barrier_after_it_was_written(run_script, folder):
    (folder / "old").write_text("real")
    text = """
import os, pathlib
def look():
    dist.barrier()
    print(*(p.read_text() if (p := pathlib.Path(n)).exists() else "-" for n in ("old", "out/a")))
    dist.barrier()
look()
if rank == 0:
    os.mkdir("draft"), pathlib.Path("draft/a").write_text("new"), os.rename("draft", "out")
    pathlib.Path("old").write_text("changed")
look()
rank or os.remove("out/a")
look()
"""
    done, printed = run_script(START + text, gpus=2)
    assert (done.status, printed) == (0, ["real -", "changed new", "changed -"] * 2)
    assert ((folder / "old").read_text(), (folder / "out").exists()) == ("real", False)


def test_rank_0_runs_for_a_file_that_the_one_asked_for_needs(run_script):
    text = "rank or open('data', 'w').close()\ndist.barrier()\nopen('data').close()"
    done, _ = run_script(START + text, gpus=4, rank=2)
    assert (done.status, ranks_run(done)) == (0, [2])


@pytest.mark.parametrize("names", ["glob.glob('part*')", "['part0', 'part1']"])
def test_a_rank_runs_again_for_a_file_of_a_later_one(run_script, names):
    text = f"""
import glob
with open(f"part{{rank}}", "w") as file:
    file.write(str(1 << 21))
dist.all_reduce(x)
rank or x.repeat(sum(int(open(name).read()) for name in {names}))
"""
    done, _ = run_script(START + text, gpus=2)
    assert (done.status, done.result.worst.peak.allocated >> 20) == (0, 64)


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


def test_a_rank_runs_again_for_a_broadcast_from_a_later_one(run_script):
    program = """
dist.broadcast(n := torch.tensor([rank << 22], device="cuda"), 1)
x.repeat(n.item()) if rank == 0 else None
"""
    done, _ = run_script(START + program, gpus=2)
    assert (ranks_run(done), done.result.worst.peak.allocated >> 20) == ([0, 1], 64)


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
    done, _ = run_script(program, gpus=4, rank=0)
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


GATHERS = """
def total(n):
    dist.all_reduce(n := torch.tensor([n], device="cuda"))
    return n
y = x.repeat(total(rank + 1).item())
y = x.repeat(total(5).item())
unlike, alike, large, ids = ([x.long() for _ in range(size)] for _ in range(4))
dist.all_gather_object(unlike, [0] * (1 + 99 * rank))
y = x.repeat(sum(map(len, unlike)))
dist.all_gather_object(alike, [0] * 99)
y = x.repeat(sum(map(len, alike)))
dist.all_gather(ids, torch.arange(4, device="cuda") + 4 * rank)
classes = torch.cat(ids).unique()
dist.all_gather_object(large, bytes([rank]) * (40 << 20))
print(total(rank + 1).item(), sum(map(len, unlike)), len(classes), len(large[1]) >> 20)
"""


def test_ranks_that_differ_run_again_with_their_collectives_true_results(run_script):
    done, printed = run_script(START + GATHERS, gpus=2)
    assert (done.status, printed) == (0, ["2 2 4 40", "4 200 4 40", *["3 101 8 40"] * 2])


def test_each_rank_gets_its_own_part_of_what_the_others_hand_out(run_script):
    text = """
sent = torch.tensor([10 * rank + 1, 10 * rank + 2], device="cuda")
got, total, share = torch.zeros_like(sent), *(torch.zeros_like(sent[:1]) for _ in "12")
dist.all_to_all_single(got, sent)
dist.reduce_scatter_tensor(total, sent)
dist.scatter(share, None if rank else list(sent.split(1)))
x.repeat(got.sum().item(), total.item(), share.item())
print(*got.tolist(), total.item(), share.item())
"""
    done, printed = run_script(START + text, gpus=2)
    assert (done.status, printed[2:]) == (0, ["1 11 12 1", "2 12 14 2"])


def test_a_job_that_cannot_run_again_names_what_its_ranks_differences_decided(run_script):
    done, _ = run_script(START + GATHERS, gpus=2, online=True)
    lines = sorted(int(each.rpartition(":")[2]) for each in done.virtual_run.unlike_ranks)
    assert (done.status, lines) == (3, [11, 15, 19])
    assert "verdict.unlike_ranks" in codes(done.summary)


def test_a_library_pads_to_the_longest_of_all_ranks(run_script):
    pytest.importorskip("accelerate")
    text = """
from accelerate import Accelerator
print(len(Accelerator().pad_across_processes(x.repeat(1 + rank))))
"""
    done, printed = run_script(START + text, gpus=2)
    assert (done.status, printed[-2:]) == (0, ["8", "8"])


def test_a_launcher_that_uses_the_gpu_may_lack_the_ranks_results(run_script):
    program = """
        import torch
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(print, nprocs=2, start_method="fork")
            torch.ones(4, device="cuda")
    """
    done, _ = run_script(program, gpus=2)
    assert (done.status, "verdict.shared" in codes(done.summary)) == (3, True)


def test_what_cannot_be_passed_on_is_named(run_script):
    text = """
import glob, multiprocessing, os, time
with open("all.txt", "a") as file:
    file.write("one line")
dist.broadcast_object_list(name := [f"run{time.time_ns()}"])
os.makedirs(name[0], exist_ok=True), open(f"{name[0]}/{rank}", "w").close()
dist.monitored_barrier(dist.new_group(backend="gloo"))
rank or (open("all.txt").read(), glob.glob(f"{name[0]}/*"), len(multiprocessing.Manager().dict()))
"""
    done, _ = run_script(START + text, gpus=2)
    names = {"1", "a manager's DictProxy", "all.txt"}
    assert (done.status, set(done.virtual_run.shared)) == (3, names)


def test_a_parent_gets_a_result_for_each_rank_and_all_their_files(run_script, folder):
    (folder / "part1").write_text("old")
    program = """
        import multiprocessing, pathlib, torch

        def work(rank, results):
            torch.distributed.init_process_group("nccl", rank=rank, world_size=2)
            torch.ones(4, device=rank)
            pathlib.Path(f"part{rank}").write_text("new")
            results.put(7)

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            results = context.Queue()
            workers = [context.Process(target=work, args=(n, results)) for n in range(2)]
            for each in workers:
                each.start()
            found = [results.get() for _ in workers]
            for each in workers:
                each.join()
            print(found, pathlib.Path("part1").read_text())
    """
    done, printed = run_script(program, gpus=2)
    assert (done.status, printed) == (0, ["[7, 7] old", "[7, 7] new", "[7, 7] new"])
