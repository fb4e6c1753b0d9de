"""Prepares a process for the virtual GPU, once it has imported torch."""

from __future__ import annotations

import atexit
import ctypes
import importlib.machinery
import re
from functools import partial
from typing import Any

from ...run_record import Journal
from ..record.recorded_process import recording_process
from ..record.session import Session
from . import cuda_stubs
from .journal import current_line, note_made_up_results, run_config, write_journal
from .patching import apply, override, patch
from .stopping import abort_run, end, on_exit, skip_last_collections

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
    # Not at once, since it counts the GPUs, and the script may yet choose them.
    torch.cuda._lazy_call(partial(_check_kernels, torch))
    from .compiling import keep_inductor_out_of_snapshots
    from .ranks import has_joined, run_one_rank
    from .run_info import add_run_info
    from .values.dispatch import track_values
    from .weights.checkpoints import use_sparse_files
    from .workspaces import watch_workspaces

    _stop_at_unsupported_calls()
    # Whatever numbers the script lists in CUDA_VISIBLE_DEVICES, such cards are taken to exist.
    override(torch.cuda, _device_count_nvml=lambda: cuda_stubs.listed_devices())
    run_one_rank(run_config().rank, run_config().ranks)
    watch_workspaces()
    apply(keep_inductor_out_of_snapshots, torch)
    track_values()
    use_sparse_files()
    # Made-up probabilities would fail its checks.
    torch.distributions.Distribution.set_default_validate_args(False)
    atexit.register(lambda: skip_last_collections(has_joined()))
    session = recording_process(add_run_info).session
    session.on_failure = lambda problem: write_journal(Journal(problems=[problem]))
    session.attach(torch)
    on_exit.append(session.save_at_exit)
    _follow_the_job(torch, session)


def _stop_at_unsupported_calls() -> None:
    """Also in each library that loads later, or a script might catch such a call's failure."""

    def load_and_cover(load: Any, *args: Any, **options: Any) -> Any:
        loaded = load(*args, **options)
        cuda_stubs.stub_unsupported_calls(_on_stop)
        return loaded

    patch(ctypes.CDLL, "__init__")(load_and_cover)
    patch(importlib.machinery.ExtensionFileLoader, "create_module")(load_and_cover)
    cuda_stubs.stub_unsupported_calls(_on_stop)


def _follow_the_job(torch: Any, session: Session) -> None:
    from .backward import watch_backward
    from .compiling import uncompiled
    from .crashes import watch_process
    from .length.loaders import follow_loaders
    from .length.stop_policy import stop_policy
    from .rank_clock import follow_barriers
    from .skipping.calls import intercept_calls
    from .skipping.skipped_work import skipped_work
    from .skipping.updates import intercept_updates
    from .source import tracer
    from .steps import step_counter
    from .survey import survey_job
    from .values.collectives import mirror_objects
    from .watcher import PeakKeeper, start_watching

    capture = session.torch_capture
    keeper = PeakKeeper(run_config().max_events, capture.set_aside)
    capture.before_saving = keeper.look
    torch.cuda._lazy_call(partial(start_watching, keeper))
    watch_process(torch)
    step_counter().on_new_step += [
        capture.note_step,
        note_made_up_results,
        skipped_work().count_step,
    ]
    watch_backward(stop_policy().note_backward)
    intercept_calls()
    intercept_updates()
    follow_loaders()
    if run_config().ranks > 1:
        from .rank_processes import follow_managers, repeat_results

        apply(follow_managers, importlib.import_module("multiprocessing.managers"))
        apply(repeat_results, importlib.import_module("multiprocessing.queues"))
        apply(follow_barriers, torch.distributed)
        apply(mirror_objects, torch.distributed)
    if run_config().surveys:
        survey_job()
    tracer.on_new_line += [stop_policy().note_new_line, skipped_work().note_new_line]
    tracer.trace_lines(uncompiled)


def _check_kernels(torch: Any) -> None:
    """Stops the run if this build of torch has no kernels for the card.

    Machine code runs on later cards of its own major version, and PTX on any later card.
    """
    name, card = run_config().card, round(run_config().compute_capability * 10)
    flags = re.findall("code=(sm|compute)_([0-9]+)", torch.__config__.show())
    built = [(kind, int(number)) for kind, number in flags]
    if built and not any(n <= card and (k == "compute" or n // 10 == card // 10) for k, n in built):
        listed = ", ".join(dict.fromkeys(str(number / 10) for _, number in built))
        write_journal(
            Journal(
                problems=[
                    f"torch {torch.__version__} has no kernels for the {name}, so the job can't "
                    f"run on it. The card's compute capability is {card / 10}, and this build is "
                    f"for {listed}. Install a build that supports the card, or choose another "
                    "card"
                ]
            )
        )
        end(2)
