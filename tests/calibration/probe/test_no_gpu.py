"""Status 2, advice and no file, where a command can't work."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

import allocsim

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds a mock of libcuda.so.1")
COMMANDS = [["probe"], ["probe", "--footprint"], ["record"]]


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """Folders with a libcuda that can't be loaded, finds no GPU, or can't start."""
    folders = {status: tmp_path_factory.mktemp("driver") for status in (None, 100, 803)}
    for status, folder in folders.items():
        if status is None:
            (folder / "libcuda.so.1").write_bytes(b"")
            continue
        source = f'extern "C" int cuInit() {{ return {status}; }}'
        compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
        subprocess.run(compiler, input=source, text=True, check=True)
    return folders


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("status", "cause"), [(None, "driver is not installed"), (100, "no GPU"), (803, "error 803")]
)
def test_no_driver_or_no_gpu(command_line, drivers, tmp_path, command, status, cause):
    program = ["--", "touch", tmp_path / "ran"] if command != ["probe"] else []
    environment = os.environ | {"LD_LIBRARY_PATH": str(drivers[status])}
    message = command_line(*command, "-o", tmp_path / "out", *program, status=2, env=environment)
    assert cause in message
    assert "Run this on the machine with the GPU" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", [allocsim.probe, allocsim.footprint])
def test_a_missing_extra(monkeypatch, call):
    def version(package):
        if package == "cuda-bindings":
            raise importlib.metadata.PackageNotFoundError(package)
        return "1"

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(
        allocsim.InputError, match=r"extra 'probe'; run: pip install cuda-bindings$"
    ):
        call()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--device", "1"], "CUDA has no GPU 1"), (["--api", "runtime"], "try --api driver")],
)
def test_a_device_or_an_api_that_is_not_there(plug_in, command_line, tmp_path, options, cause):
    plug_in()
    assert cause in command_line("probe", "-o", tmp_path / "out", *options, status=2)
    assert not list(tmp_path.iterdir())
