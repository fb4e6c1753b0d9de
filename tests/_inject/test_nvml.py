"""Cards that tell less than the virtual GPU does. The mock has nvidia-ml-py's own signatures."""

import os
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest

from allocsim._inject import libcuda
from allocsim._inject.nvml import Nvml
from allocsim._inject.record.nvml_watcher import NvmlWatcher

NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(libcuda, "bus_id", lambda ordinal: "0000:01:00.0")
    names = [
        name for name in vars(pynvml) if name.startswith(("nvmlInit", "nvmlDeviceGet", "nvmlSys"))
    ]
    mock = SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        NVMLLibraryMismatchError=pynvml.NVMLLibraryMismatchError,
        nvmlMemory_v2=pynvml.nvmlMemory_v2,
        **{name: create_autospec(getattr(pynvml, name)) for name in names},
    )
    mock.nvmlDeviceGetCount.return_value = 1
    mock.nvmlDeviceGetMigMode.side_effect = NOT_SUPPORTED
    mock.nvmlDeviceGetIndex.return_value = 0
    mock.nvmlDeviceGetComputeRunningProcesses.return_value = []
    mock.nvmlDeviceGetMemoryInfo.return_value = pynvml.c_nvmlMemory_v2_t(used=100, reserved=7)
    return mock


@pytest.mark.parametrize(
    ("pid", "size", "share"),
    [(os.getpid(), 30, 30), (os.getpid(), None, 50), (1, 30, 50)],
    ids=["listed", "no figure", "another namespace"],
)
def test_the_cards_change_stands_in_for_a_missing_figure(api, pid, size, share):
    meter = Nvml(api).meter(0)
    api.nvmlDeviceGetMemoryInfo.return_value = pynvml.c_nvmlMemory_v2_t(used=150)
    api.nvmlDeviceGetComputeRunningProcesses.return_value = [
        SimpleNamespace(pid=pid, usedGpuMemory=size)
    ]
    assert meter.share(meter.read()) == share


def test_an_old_driver_has_no_reserve(api):
    def first_version_only(handle, version=None):
        if version:
            raise NOT_SUPPORTED
        return pynvml.c_nvmlMemory_t(used=100)

    assert Nvml(api).meter(0).read().driver_reserve == 7
    api.nvmlDeviceGetMemoryInfo.side_effect = first_version_only
    sample = Nvml(api).meter(0).read()
    assert (sample.used, sample.driver_reserve) == (100, None)


def test_a_card_that_tells_nothing(api):
    api.nvmlDeviceGetMemoryInfo.side_effect = NOT_SUPPORTED
    assert Nvml(api).meter(0).read() is None
    api.nvmlDeviceGetCount.side_effect = NOT_SUPPORTED
    assert Nvml(api).meter(0) is None


@pytest.mark.parametrize("mode", [pynvml.NVML_DEVICE_MIG_DISABLE, pynvml.NVML_DEVICE_MIG_ENABLE])
def test_a_slice_never_gets_its_whole_cards_figures(api, mode):
    api.nvmlDeviceGetMigMode.side_effect = lambda _: [mode, mode]
    assert (Nvml(api).meter(0) is None) == (mode == pynvml.NVML_DEVICE_MIG_ENABLE)


def test_a_name_that_is_no_text(api):
    api.nvmlDeviceGetName.side_effect = lambda _: b"\xf8\x95".decode()
    assert Nvml(api).ask("nvmlDeviceGetName", 0) is None


def test_the_context_is_taken_at_the_peak_and_not_after_nccl_has_gone(api):
    held = {"reserved": 0}
    watcher = NvmlWatcher(Nvml(api), lambda: [0], lambda _: held["reserved"], late=False)
    watcher.stop()
    for reserved, outside in ((10, 500), (900, 1200), (900, 500)):
        process = SimpleNamespace(pid=os.getpid(), usedGpuMemory=reserved + outside)
        api.nvmlDeviceGetComputeRunningProcesses.return_value = [process]
        held["reserved"] = reserved
        watcher.sample()
    assert watcher.about_card(0).items() >= {"context": 1200, "nvidia_smi": 2100}.items()
