"""Programs with no framework, and allocations outside PyTorch's pool."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

import allocsim
from allocsim.launch.virtual import LIBRARY
from tests.support.programs import MiB
from tests.support.torch_python import needs_torch

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="it takes Linux")

PROGRAM = """#include <cstddef>
extern "C" int cudaMalloc(void**, size_t), cudaMallocAsync(void**, size_t, void*), cudaFree(void*),
    cudaMemcpy(void*, void*, size_t, int), cuLaunchKernel(void*), cuGetExportTable(),
    cuMemCreate(size_t*, size_t, int*), cuMemMap(size_t, size_t, size_t, size_t), fork(), wait(int),
    cuMemRelease(size_t), cuMemUnmap(size_t, size_t), cudaMallocHost(void**, size_t), sleep(int),
    cuModuleLoadData(void**, const char*), cuModuleGetFunction(void**, void*, const char*),
    cuMemPoolSetAttribute(void*, int, size_t*), cudaFreeAsync(void*, void*),
    cudaDeviceSynchronize(), cudaMalloc3DArray() __attribute__((weak));
void* p;
int main() {{ {} }}
"""
MAPPED = """size_t h; int k[9]{};
cuMemCreate(&h, 9ul << 30, k); cuMemMap(4096, 0, 0, h); cuMemRelease(h);"""
LAUNCH = 'cuModuleLoadData(&p, "{}"); cuModuleGetFunction(&p, p, "k"); cuLaunchKernel(p);'


@pytest.fixture
def run_program(folder):
    def run(body, **options):
        (folder / "main.cpp").write_text(PROGRAM.format(body))
        subprocess.run(["c++", "-g", "main.cpp", LIBRARY, "-o", "main"], check=True)
        return allocsim.run(["./main"], gpu="t4", **options)

    return run


def test_one_that_is_too_big_does_not_fit_even_if_it_ignores_the_error(run_program):
    done = run_program("cudaMalloc(&p, 20ul << 30);")
    assert (done.status, done.fits, done.need.tensors) == (1, False, 20 << 30)
    assert done.summary[1].figures["site"] == "main.cpp:10"


def test_small_allocations_show_their_loss_and_tune_ranks_the_pools(run_program):
    done = run_program("for (int i = 0; i < 2000; ++i) cudaMalloc(&p, 1100 << 10);", output="t")
    assert (done.status, done.result.worst.peak.committed) == (0, 4000 * MiB)
    assert "driver.small_blocks" in [note.code for note in done.advice]
    tuning = allocsim.tune("t")
    assert tuning.worst.under(tuning.conf).needs < 2200 * MiB
    assert allocsim.explain("t").findings[0].inspection.holders[0].site == "main.cpp:10 in main"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("cuLaunchKernel(p);", 0),
        ("int n; cuLaunchKernel(p); cudaMemcpy(&n, p, 4, 2);", 3),
        ("cudaMallocAsync(&p, 8ul << 30, 0); cudaMalloc(&p, 9ul << 30);", 1),
        ("cudaMalloc(&p, 9ul << 30); cudaMallocAsync(&p, 8ul << 30, 0);", 1),
        ("cudaMalloc(&p, 9ul << 30); cudaFree(p); cudaMallocAsync(&p, 8ul << 30, 0);", 0),
        ("cudaMallocHost(&p, 4); cuLaunchKernel(p);", 3),
        (f"{MAPPED} cudaMalloc(&p, 9ul << 30);", 1),
        (f"{MAPPED} cuMemUnmap(4096, 9ul << 30); cudaMalloc(&p, 9ul << 30);", 0),
        (LAUNCH.format(".global .align 4 .b8 table[16000000000];"), 1),
        (LAUNCH.format(".local .align 4 .b8 __local_depot0[400000];"), 1),
        ("for (volatile int n = 1; n;);", 124),
    ],
)
def test_how_much_the_verdict_covers(run_program, body, status):
    limit = 1 if status == 124 else None
    assert run_program("cudaMalloc(&p, 8); " + body, time_limit=limit).status == status


@pytest.mark.parametrize(("threshold", "kept"), [("0", 0), ("64 << 20", 64), ("~0ul", 1024)])
def test_the_pool_keeps_what_the_programs_threshold_says(run_program, threshold, kept):
    done = run_program(
        f"size_t most = {threshold}; cuMemPoolSetAttribute(0, 4, &most);"
        "cudaMallocAsync(&p, 1 << 30, 0); cudaFreeAsync(p, 0); cudaDeviceSynchronize();"
    )
    assert done.result.worst.timeline.reserved[-1] == kept * MiB


@pytest.mark.parametrize(
    ("body", "cause"),
    [("cuGetExportTable();", "-cudart shared"), ("cudaMalloc3DArray();", "cudaMalloc3DArray")],
)
def test_one_that_cannot_run_there_is_refused(run_program, body, cause):
    done = run_program("cudaMalloc(&p, 8); " + body)
    assert (done.status, done.fits, cause in done.problem) == (2, None, True)


def test_processes_share_the_card(run_program):
    done = run_program("fork(); cudaMalloc(&p, 9ul << 30); sleep(2); wait(0);")
    assert (done.status, done.processes) == (1, 2)


@pytest.mark.parametrize(("between", "status"), [("&& sleep 1 &&", 0), ("& sleep 2;", 3)])
def test_processes_that_only_the_clock_keeps_apart_may_not_fit(run_program, between, status):
    run_program("cudaMalloc(&p, 9ul << 30);")
    done = allocsim.run(["sh", "-c", f"./main {between} ./main"], gpu="t4")
    assert (done.status, done.processes) == (status, 2)


@pytest.mark.skipif(not find_spec("cupy"), reason="it takes CuPy")
def test_cupy_is_refused_by_name(folder):
    with pytest.raises(allocsim.InputError, match=r"CuPy .* 'allocsim record'"):
        allocsim.run([sys.executable, "-c", "import cupy; cupy.zeros(9)"], gpu="t4")


@needs_torch
def test_pytorch_is_not_taken_for_a_plain_program(run_script):
    done, _ = run_script("import torch; torch.empty(9, device='cuda')", launcher=["-I"])
    assert (done.status, done.fits, "without -I" in done.problem) == (2, None, True)


@needs_torch
def test_an_extensions_own_memory_counts_in_a_pytorch_job(run_script):
    program = """
        import ctypes, torch
        x = torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(9 << 30))
    """
    done, _ = run_script(program, gpu="a10g", output="t")
    assert (done.status, done.result.worst.nvidia_smi.expected >> 30) == (0, 17)
    assert not allocsim.replay("t", gpu="t4").fits
    assert run_script(program, gpu="t4")[0].result.worst.verdict.failure == "library"
