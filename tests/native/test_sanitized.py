"""The core's own tests, under the address and undefined-behaviour sanitizers."""

import pickle
import subprocess

import pytest

from tests.support.recordings import CASES


@pytest.fixture(scope="module")
def core_tests(pytestconfig):
    build = pytestconfig.rootpath / "build" / "sanitized"
    options = ("-GNinja", "-DALLOCSIM_PYTHON=OFF", "-DALLOCSIM_TESTS=ON")
    subprocess.run(["cmake", "-S", pytestconfig.rootpath, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "core_tests"


def assert_passes(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[done.stderr.rfind("seed ") :]


@pytest.mark.parametrize("name", ["holes", "driver", "free_list", "caching_allocator"])
def test_core(core_tests, name):
    assert_passes(core_tests, name, "0", "60")


def test_damaged_snapshots(core_tests, tmp_path):
    for index, case in enumerate(CASES):
        (tmp_path / f"{index:02}").write_bytes(pickle.dumps(case.snapshot, 2 + index % 4))
    assert_passes(core_tests, "damaged_snapshots", "0", "600", *sorted(tmp_path.iterdir()))
