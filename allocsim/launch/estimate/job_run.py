"""One run of a job on the virtual GPU."""

import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path

from allocsim._inject.estimate.job import Job
from allocsim._util.files import TRACE, check_output, write_atomically
from allocsim._util.scratch import scratch_folder
from allocsim.analysis.replay import Result
from allocsim.errors import InputError, Interrupted
from allocsim.launch import virtual
from allocsim.models.gpus import Gpu

# The working folder is dropped from the path, as it may hold anything.
_START = "import sys; del sys.path[0]; import _allocsim._inject.estimate.main as job; job.main()"


@dataclass(frozen=True)
class JobRun:
    job: Job
    """With all defaults filled in."""
    result: Result
    architecture: str
    parameters: int
    longest_input: int | None
    image_tokens: int

    @property
    def fits(self) -> bool:
        return self.result.fits


def run_job(job: Job, gpu: Gpu, python: str, output: Path | None, limitless: bool) -> JobRun:
    if output:
        check_output(output, TRACE)
    with scratch_folder() as folder:
        file, log = Path(folder, "job.json"), Path(folder, "log")
        file.write_text(json.dumps(asdict(job)), "utf-8")
        with log.open("wb") as printed:
            done = virtual.run(
                [python, "-c", _START, str(file)],
                gpu=gpu,
                gpus=job.gpus,
                steps=0,
                time_limit=0,
                rank=0,
                finds_need=False,
                limitless=limitless,
                max_events=2**32 - 1,  # The parts need the whole history.
                output=output and folder / "trace",
                conf=job.conf,
                unprotected=True,  # It is our own script, which saves nothing.
                stdout=printed.fileno(),
                stderr=printed.fileno(),
            )
        found = json.loads(file.read_text("utf-8"))
        traces = [path.read_bytes() for path in done.traces]
        last_words = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    if done.status - 128 in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        raise Interrupted(done.status - 128)
    if problem := done.problem or found.get("error"):
        raise InputError(problem)
    if done.result is None or done.fits is None:
        raise InputError(f"the job can't run: {found.get('failure') or last_words or done.status}")
    if output:
        write_atomically(output, traces[0], TRACE)
    return JobRun(
        Job(**found["job"]),
        done.result,
        found["architecture"],
        found["parameters"],
        found["longest_input"],
        found["image_tokens"],
    )
