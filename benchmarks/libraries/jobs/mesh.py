"""A small transformer on a mesh of pipeline, data and tensor parallelism, two wide in each."""

import os
import sys

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, WORDS, BATCH, LENGTH = 1024, 32000, 8, 1024

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl", device_id=device)
mesh = init_device_mesh("cuda", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
place, count = mesh["pp"].get_local_rank(), 4 if "interleaved" in sys.argv else 2


def stage_of(index):
    block = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(block.cuda(), mesh["tp"], plan)
    first = [nn.Embedding(WORDS, WIDTH)] * (index == 0)
    last = [nn.Linear(WIDTH, WORDS)] * (index == count - 1)
    module = nn.Sequential(*first, block, *last).cuda()
    for part in (*module.children(), module):
        fully_shard(part, mesh=mesh["dp"])
    return pipelining.PipelineStage(module, index, count, device, group=mesh["pp"].get_group())


def loss(scores, labels):
    return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


stages = [stage_of(index) for index in range(place, count, 2)]
if count == 2:
    schedule = pipelining.Schedule1F1B(stages[0], 4, loss_fn=loss)
else:
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=loss)
weights = [each for stage in stages for each in stage.submod.parameters()]
optimizer = torch.optim.AdamW(weights, foreach=False)
for _ in range(4):
    tokens = torch.randint(WORDS, (BATCH, LENGTH), device=device)
    schedule.step(target=tokens) if place else schedule.step(tokens)
    optimizer.step()
    optimizer.zero_grad()
