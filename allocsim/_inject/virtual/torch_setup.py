"""Prepares a process for the virtual GPU, once it has imported torch."""

from __future__ import annotations

import itertools
import re
import sys
from functools import partial
from typing import Any

from ..record.recorded_process import recording_process
from . import cuda_stubs
from .journal import OWN_FILES, current_line, run_config, write_journal
from .stopping import abort_run, end, on_exit

_OLDEST_TORCH, _OLDEST_CUDA = (2, 4), 12


@cuda_stubs.StopHandler  # type: ignore[untyped-decorator]
def _on_stop(reason: bytes) -> None:
    abort_run(f"{reason.decode()} (at {current_line()})")


def attach(torch: Any) -> None:
    cuda, release = torch.version.cuda, torch.__version__
    if cuda is None:
        abort_run(
            f"torch {release} was built without CUDA. The virtual GPU runs a CUDA build, which "
            "installs without a GPU too: pip install --force-reinstall torch"
        )
    if release < _OLDEST_TORCH or int(cuda.partition(".")[0]) < _OLDEST_CUDA:
        abort_run(f"torch {release} is too old; it takes 2.4 or later, built for CUDA 12 or 13")
    _check_kernels(torch)
    from .ranks import run_first_rank_only
    from .step_counter import StepCounter
    from .values.dispatch import track_values

    cuda_stubs.stub_unsupported_calls(_on_stop)
    # NVML's count would be cut down by any CUDA_VISIBLE_DEVICES that the script sets.
    torch.cuda._device_count_nvml = lambda: -1
    run_first_rank_only(run_config().gpus)
    track_values()
    # Made-up probabilities would fail its checks.
    torch.distributions.Distribution.set_default_validate_args(False)
    steps = StepCounter(run_config().steps)
    session = recording_process(partial(_add_run_info, steps)).session
    steps.on_step = session.note_step
    session.on_failure = partial(write_journal, "problem")
    session.attach(torch)
    on_exit.append(session.save_at_exit)


def _check_kernels(torch: Any) -> None:
    """Stops the run if this build of torch has no kernels for the card.

    Machine code runs on later cards of its own major version, and PTX on any later card.
    """
    name, card = run_config().card, round(run_config().compute_capability * 10)
    # Unlike get_arch_list(), this leaves the process free to fork.
    flags = re.findall("code=(sm|compute)_([0-9]+)", torch.__config__.show())
    built = [(kind, int(number)) for kind, number in flags]
    if built and not any(n <= card and (k == "compute" or n // 10 == card // 10) for k, n in built):
        listed = ", ".join(dict.fromkeys(str(number / 10) for _, number in built))
        write_journal(
            "problem",
            f"torch {torch.__version__} has no kernels for the {name}, so the job can't run on it. "
            f"The card's compute capability is {card / 10}, and this build is for {listed}. "
            "Install a build that supports the card, or choose another card",
        )
        end(2)


def _add_run_info(steps: Any, snapshot: dict[str, Any]) -> None:
    """Removes allocsim's own frames from a snapshot, and adds how the run went."""
    from .values.reads import invented_reads

    if hasattr(sys, "last_value"):  # An exception is ending the program.
        write_journal("failed", True)
    events = list(itertools.chain(*snapshot["device_traces"]))
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    for holder in (*events, *blocks):
        frames = holder.get("frames")
        while frames and frames[0]["filename"].startswith(OWN_FILES):
            del frames[0]
    if run_config().true_total:
        for device in snapshot["allocsim"]["devices"]:
            device.update(total=run_config().true_total, capacity=None)
    snapshot["allocsim"]["played"] = {
        "steps": steps.taken,
        "was_stopped": steps.was_stopped,
        "planned_steps": steps.planned,
        "gpus": run_config().gpus,
        "lag": run_config().lag,
        "communicators": cuda_stubs.communicators(),
        "nccl_ran_out": cuda_stubs.nccl_ran_out(),
        "workspaces": sorted(cuda_stubs.workspaces(True) | cuda_stubs.workspaces(False)),
        "optional_workspaces": sorted(cuda_stubs.workspaces(True)),
        "invented": invented_reads(),
    }
