"""What a program does to the allocator while it runs is recorded, and replayed exactly."""

import allocsim
from allocsim.trace import Op
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

PEAKS = "print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())"


def assert_exact(trace, printed):
    what_if = allocsim.replay(trace, capacity="1 TiB").worst
    assert allocsim.verify(trace).exact
    assert (what_if.what_if, f"{what_if.peak.allocated} {what_if.peak.reserved}") == (True, printed)


def test_settings_that_change(run_script):
    program = f"""
        import random, torch
        random.seed(1)
        live = []
        for text in (
            "max_split_size_mb:128", "max_split_size_mb:20", "roundup_power2_divisions:4",
            "max_split_size_mb:64,max_non_split_rounding_mb:200", "max_split_size_mb:32",
            "expandable_segments:True", "max_split_size_mb:40", "expandable_segments:False", "",
        ):
            torch.cuda.memory._set_allocator_settings(text)
            for _ in range(400):
                if live and random.random() < 0.48:
                    live.pop(random.randrange(len(live)))
                else:
                    size = int(2 ** random.uniform(9, 28))
                    live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        {PEAKS}
    """
    done, printed = run_script(program)
    trace = done.result.trace
    assert (trace.conf, trace.devices[0].count(Op.CONFIGURE)) == ("max_split_size_mb:128", 8)
    assert_exact(trace, printed[0])


def test_the_pool_checkpoints_of_graph_trees(run_script):
    program = f"""
        import torch
        @torch.compile(backend="cudagraphs")
        def step(x, way):
            y = x @ x
            z = torch.cat([y, y]) @ x
            torch._dynamo.graph_break()
            return z @ y @ y if way == 1 else z.t() @ z if way == 2 else y @ y
        with torch.no_grad():
            for way in (0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 1):
                torch.compiler.cudagraph_mark_step_begin()
                step(torch.ones(1024, 1024, device="cuda"), way)
        {PEAKS}
    """
    done, printed = run_script(program)
    assert done.result.worst.trace.count(Op.RESTORE) > 0
    assert_exact(done.result.trace, printed[0])
