"""What a framework or a command holds before it does any real work."""

import importlib
import importlib.util
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen

from allocsim._inject.nvml import Nvml
from allocsim._util.processes import start
from allocsim.calibration.probe.frameworks import FRAMEWORKS
from allocsim.calibration.probe.worker_launch import Progress, describe_target, in_fresh_process
from allocsim.calibration.readings import Footprint, Readings
from allocsim.errors import InputError

_INTERVAL = 0.005


def footprint(
    command: Sequence[str] = (),
    *,
    device: int = 0,
    progress: Progress | None = None,
    stdout: int | None = None,
) -> Readings:
    """Measure each installed framework, or else a command, whose output goes to ``stdout``.

    For a framework, that is host memory once it is imported, and GPU memory after one tiny matrix
    product. For a command it is the peak of each, over all its processes.
    """
    announce = progress or (lambda *_: None)
    announce("the card", 0, 1)
    readings, _, bus_id = describe_target(device, "driver")
    if command:
        return replace(readings, footprints=[_of_command(command, bus_id, stdout)])
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    if not installed:
        titles = ", ".join(framework.title for framework in FRAMEWORKS.values())
        raise InputError(f"none of {titles} is installed here; give a command after --")
    footprints = []
    for done, name in enumerate(installed):
        title, _, environment = FRAMEWORKS[name]
        announce(title, done, len(installed))
        results, problem = in_fresh_process(environment, job="framework", device=device, name=name)
        figures = {key: value for result in results for key, value in result.items()}
        footprints.append(Footprint(title, **figures, problem=problem))
    return replace(readings, footprints=footprints)


@contextmanager
def _ending_with_us(child: Popen[bytes]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        psutil = importlib.import_module("psutil")
        with suppress(psutil.Error):
            for process in [root := psutil.Process(child.pid), *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.terminate()
        raise


def _of_command(command: Sequence[str], bus_id: str | None, stdout: int | None) -> Footprint:
    psutil = importlib.import_module("psutil")
    meter = Nvml().meter_at(bus_id)
    if meter is None or meter.before is None:
        raise InputError("NVML gives no memory figures for this card")
    host = by_process = by_card = 0
    with start(command, None, stdout) as child, _ending_with_us(child):
        while child.poll() is None:
            with suppress(psutil.Error):  # One of them has just ended.
                family = [root := psutil.Process(child.pid), *root.children(recursive=True)]
                if sample := meter.read([process.pid for process in family]):
                    by_process = max(by_process, sample.process or 0)
                    by_card = max(by_card, sample.used - meter.before.used)
                host = max(host, sum(process.memory_info().rss for process in family))
            time.sleep(_INTERVAL)

    gpu = by_process or by_card or None
    problem = None if gpu else "it was not seen on this GPU; does it stay long enough?"
    return Footprint(
        name=Path(command[0]).name,
        host=host or None,
        gpu=gpu,
        method=None if gpu is None else "process" if by_process else "card",
        problem=f"it ended with status {child.returncode}" if child.returncode else problem,
    )
