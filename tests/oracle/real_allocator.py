"""Runs programs on PyTorch's real allocator. It is started in a Python that has torch.

Each line of input is a job as JSON, and gets one line of output. Each job runs in a forked child,
since the allocator reads its settings once.
"""

import contextlib
import ctypes
import json
import os
import pickle
import sys
import traceback
import warnings

import torch
import torch._inductor  # A snapshot imports this, which would take each child two seconds.


class Run:
    def __init__(self):
        self.streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(4))]
        self.tensors, self.pools, self.graphs = {}, {}, {}
        self.addresses = []
        self.scope = contextlib.ExitStack()
        self.launch = ctypes.CDLL(None).cudaLaunchKernel

    def alloc(self, name, size, stream):
        self.launch()  # The stand-in's events complete after a number of launches.
        with torch.cuda.stream(self.streams[stream]):
            try:
                self.tensors[name] = torch.empty(size, dtype=torch.uint8, device="cuda")
            except torch.cuda.OutOfMemoryError:
                self.addresses.append(None)
            else:
                self.addresses.append(self.tensors[name].data_ptr())

    def free(self, name, delayed):
        tensor = self.tensors.pop(name, None)
        if tensor is not None and delayed:
            tensor.record_stream(self.streams[4])

    def empty_cache(self):
        torch.cuda.empty_cache()

    def new_pool(self, name, options):
        self.pools[name] = torch.cuda.MemPool(**options)

    def enter_pool(self, name):
        self.scope.enter_context(torch.cuda.use_mem_pool(self.pools[name]))

    def drop_pool(self, name):
        del self.pools[name]

    def enter_graph(self, name):
        self.graphs[name] = torch.cuda.CUDAGraph()
        self.scope.enter_context(torch.cuda.graph(self.graphs[name], stream=self.streams[3]))

    def drop_graph(self, name):
        del self.graphs[name]

    def leave(self):
        self.scope.close()


def run_program(job):
    run = Run()
    for index, (op, *arguments) in enumerate(job["steps"]):
        if index == job["record_from"]:
            torch.cuda.memory._record_memory_history(stacks="python", **job["history"])
        getattr(run, op)(*arguments)
        if job["stop_at_oom"] and run.addresses[-1:] == [None]:
            break
    with open(job["snapshot"], "wb") as out:  # noqa: PTH123
        pickle.dump(torch.cuda.memory._snapshot(), out)
    return {"addresses": run.addresses, "stats": torch.cuda.memory_stats()}, run


def parse_conf(job):
    torch.cuda.init()
    try:
        torch.cuda.memory._set_allocator_settings(job["text"])
    except Exception:
        return {"valid": False}, None
    return {"valid": True, **torch.cuda.memory._snapshot().get("allocator_settings", {})}, None


def serve(job):
    os.environ.update(job["environment"])
    try:
        if conf := job.get("conf"):
            torch.cuda.memory._set_allocator_settings(conf)
        answer, _keep_alive = parse_conf(job) if "text" in job else run_program(job)
    except Exception:
        answer = {"error": traceback.format_exc()}
    print(json.dumps(answer), flush=True)
    os._exit(0)


warnings.simplefilter("ignore")
print(json.dumps(torch.__version__), flush=True)
for line in sys.stdin:
    if (child := os.fork()) == 0:
        serve(json.loads(line))
    if status := os.waitpid(child, 0)[1]:
        print(json.dumps({"error": f"the child ended with status {status}"}), flush=True)
