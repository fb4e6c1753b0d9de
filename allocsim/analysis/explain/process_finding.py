"""From an allocator's figures up to its row in nvidia-smi. What is left over gets its own line."""

from dataclasses import dataclass
from statistics import median_low

from allocsim._util.sizes import MiB, format_size, mebibytes
from allocsim.analysis.explain.explanation import Account, AccountLine, Finding
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.models.gpus import Gpu, known_gpus


@dataclass(frozen=True)
class AllocatorTotals:
    """What an allocator held, as lines that end in a sum."""

    device: int | None
    allocated: int | None
    reserved: int | None
    lines: tuple[AccountLine, ...]

    @classmethod
    def of(cls, device: int | None, allocated: int | None, reserved: int) -> "AllocatorTotals":
        if allocated is None:
            return cls(device, None, reserved, (AccountLine("+", "reserved", reserved),))
        lines = (
            AccountLine("+", "allocated", allocated, "live tensors"),
            AccountLine(
                "+", "idle", reserved - allocated, "cache, and free space that live blocks pin"
            ),
            AccountLine("=", "reserved", reserved),
        )
        return cls(device, allocated, reserved, lines)

    @classmethod
    def of_tensors(cls, allocated: int) -> "AllocatorTotals":
        return cls(
            None, allocated, None, (AccountLine("+", "allocated", allocated, "live tensors"),)
        )


def _context_bounds(gpu: Gpu | None) -> tuple[int, int, int]:
    """The least and the most for a bare context, and the most that libraries usually add."""
    contexts = list(
        filter(None, (each.context for each in ([gpu] if gpu and gpu.context else known_gpus())))
    )
    lows = [context.low for context in contexts]
    return min(lows), max(lows), median_low(context.high - context.low for context in contexts)


def of_process(
    totals: AllocatorTotals, smi: int | None, gpu: Gpu | None, is_own_row: bool = False
) -> Finding:
    """From the allocator up to this process's row."""
    held = totals.lines[-1].size
    figures = MemoryFigures(
        "pytorch",
        device=totals.device,
        allocated=totals.allocated,
        reserved=totals.reserved,
        process=smi,
    )
    least, most, libraries = _context_bounds(gpu)
    where = f"on the {gpu.name}" if gpu and gpu.context else "by card"
    if smi is None:
        bounds = f"{mebibytes(held + least)} to {mebibytes(held + most + libraries)}"
        verdict = f"{_idle(totals)}With a context, nvidia-smi would show {bounds} ({where})."
        steps: tuple[str, ...] = ("Add --nvidia-smi SIZE, or nvidia-smi's output, to compare.",)
        return Finding(
            figures,
            None,
            verdict,
            next_steps=steps,
            accounts=(Account("This process", totals.lines),),
        )

    gap = smi - held
    context = min(max(gap, 0), most)
    extra = min(max(gap - context, 0), libraries)
    rest = gap - context - extra
    bare = (
        f"{mebibytes(most)} {where}"
        if least == most
        else f"{least // MiB:,} to {mebibytes(most)}, {where}"
    )
    lines = (
        *totals.lines,
        AccountLine("+", "context", context, f"bare: {bare}", True),
        AccountLine("+", "libraries", extra, f"cuBLAS, cuDNN: up to {mebibytes(libraries)}", True),
        AccountLine("+", "unexplained", rest, "at least" if rest > 0 else ""),
        AccountLine("=", "nvidia_smi", smi, "this process"),
    )
    verdict, steps = _about_gap(gap, rest, gpu, is_own_row)
    if totals.reserved is None:
        verdict = verdict.replace("is reserved", "is allocated")
        steps = ("The allocator's cache is the usual cause: add --reserved SIZE.",) * (rest > 0)
    return Finding(
        figures, None, verdict, next_steps=steps, accounts=(Account("This process", lines),)
    )


def of_row_alone(smi: int, gpu: Gpu | None) -> Finding:
    least, most, libraries = _context_bounds(gpu)
    bounds = f"{least // MiB:,} to {mebibytes(most + libraries)}"
    verdict = (
        f"Of the {mebibytes(smi)} in nvidia-smi, the CUDA context and its libraries take {bounds}."
    )
    steps = ("Add --reserved SIZE, from torch.cuda.memory_reserved(), to account for the rest.",)
    return Finding(MemoryFigures(None, process=smi), None, verdict, next_steps=steps)


def _idle(totals: AllocatorTotals) -> str:
    if totals.allocated is None or totals.reserved is None:
        return ""
    idle = format_size(totals.reserved - totals.allocated)
    return f"Of {format_size(totals.reserved)} reserved, {idle} holds no tensor. "


def _about_gap(
    gap: int, rest: int, gpu: Gpu | None, is_own_row: bool
) -> tuple[str, tuple[str, ...]]:
    if gap < 0:
        return (
            f"nvidia-smi shows {mebibytes(-gap)} less than is reserved, which can't be "
            "so at one moment.",
            (
                "Take both figures together, for one process and one GPU. Under Windows "
                "the rest may lie in the host's memory.",
            ),
        )
    between = f"nvidia-smi shows {mebibytes(gap)} more than is reserved."
    if rest == 0:
        return f"{between} The CUDA context and its libraries account for all of that.", ()
    steps = [
        "Kernels loaded eagerly make a context of 640 to 1,500 MiB: that is the default before "
        "torch 1.13, or with CUDA_MODULE_LOADING=EAGER."
        if gap <= 1600 * MiB
        else "",
        "NCCL takes about 0.5 GiB or more for each process group. CUDA graphs and other frameworks "
        "also allocate for themselves.",
        ""
        if is_own_row
        else (
            "If the figure is the whole card's, it includes other processes: give "
            "nvidia-smi's output."
        ),
        "" if gpu else "--gpu NAME narrows the context down.",
    ]
    explained = f"The CUDA context and its libraries account for up to {mebibytes(gap - rest)}"
    return f"{between} {explained}, and {mebibytes(rest)} is unexplained.", tuple(
        filter(None, steps)
    )
