"""What the virtual GPU reads from a module's code, and the calls that need no torch."""

import ctypes.util
import shutil
import struct
import subprocess
import sys

import pytest

import allocsim
from allocsim.calibration.probe.context_parts import ptx_for
from tests.support.programs import MiB

START = """
import ctypes, sys
from ctypes import byref, c_size_t, c_void_p
cuda = ctypes.CDLL("libcuda.so.1")
def free():
    cuda.cuMemGetInfo_v2(byref(size := c_size_t()), byref(c_size_t()))
    return size.value
"""
LAUNCH = f"""{START}
cuda.cuModuleLoad(byref(module := c_void_p()), sys.argv[1].encode())
cuda.cuModuleGetFunction(byref(kernel := c_void_p()), module, b"probe")
before = free()
assert cuda.cuLaunchKernel(kernel) == 0
print(before - free())
"""
DEEP = """.version 7.0
.target sm_52
.address_size 64
.global .u64 place;
.visible .entry probe() {
  .local .align 16 .b8 frame[2048];
  .reg .u64 at, offset;
  ld.volatile.global.u64 offset, [place];
  mov.u64 at, frame;
  add.u64 at, at, offset;
  st.local.u64 [at], offset;
  ld.local.u64 offset, [frame];
  st.volatile.global.u64 [place], offset;
  ret;
}
"""


@pytest.fixture
def printed_by(plug_in):
    plug_in(allocsim.find_gpu("h100"))
    return lambda *words: int(subprocess.check_output([sys.executable, "-c", *words]))


@pytest.fixture
def added_by(printed_by, save):
    """In MiB, beyond the first kernel's code."""
    return lambda image: printed_by(LAUNCH, save(image)) // MiB - 5


def fatbin(content, flags=0, full_size=0):
    image = struct.pack(
        "<HHIQIIIIQQQQ", 1, 257, 64, len(content), len(content), 0, 0, 52, 0, flags, 0, full_size
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 64 + len(content)) + image + content


@pytest.mark.parametrize(
    ("part", "size"), [(None, 0), ("printf", 62), ("assert", 90), ("malloc", 148)]
)
def test_the_device_runtime_costs_what_it_did_on_an_h100(added_by, part, size):
    assert added_by(ptx_for(part)) == added_by(fatbin(ptx_for(part).encode())) == size


@pytest.mark.skipif(not ctypes.util.find_library("lz4"), reason="it needs liblz4")
def test_an_image_that_is_compressed_as_before_cuda_13(added_by):
    text = ptx_for("printf").encode()
    more, rest = divmod(len(text) - 15, 255)
    only_literals = b"\xf0" + b"\xff" * more + bytes([rest]) + text
    assert added_by(fatbin(only_literals, 0x2000, len(text))) == 62
    assert added_by(fatbin(b"damaged!", 0x8000, 100)) == 90, "it is taken to be like PyTorch's"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="it needs CUDA's assembler")
@pytest.mark.parametrize(("ptx", "size"), [(DEEP, 264), (ptx_for("assert"), 90)])
def test_machine_code_shows_its_stack_and_its_asserts(added_by, save, tmp_path, ptx, size):
    subprocess.run(["ptxas", "-arch=sm_90", save(ptx, "k.ptx"), "-o", tmp_path / "k"], check=True)
    assert added_by((tmp_path / "k").read_bytes()) == size


def test_cuda_malloc_takes_a_pools_idle_memory_from_a_full_card(printed_by):
    program = f"""{START}
size = c_size_t(free() >> 30 << 30)
cuda.cuMemPoolSetAttribute(0, 4, byref(c_size_t(1 << 60)))
assert cuda.cuMemAllocAsync(byref(block := c_size_t()), size, 0) == 0
cuda.cuMemFreeAsync(block)
assert cuda.cuMemAlloc_v2(byref(block), size) == 0
while cuda.cuMemAlloc_v2(byref(block), c_size_t(2 << 20)) == 0:
    pass
print(free())
"""
    assert printed_by(program) == 2_293_760, "as on the card"
