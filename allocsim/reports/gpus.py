"""The known cards, and one card's figures with their sources."""

from collections.abc import Iterator, Sequence

from allocsim._util.sizes import KiB, MiB
from allocsim.models.gpus import Gpu
from allocsim.reports.terminal import paragraph, table

_COUNTS = ("multiprocessors", "_multiprocessor", "_bits", "_mhz")


def overview(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = [("card", "CUDA total", "standing", "context", "range", "room")]
    for gpu in gpus:
        context = gpu.context
        assert gpu.total and gpu.capacity and context, "shipped profiles are whole"  # noqa: PT018
        rows.append(
            (
                gpu.name,
                f"{gpu.total // MiB:,}",
                gpu.figures["card"]["cuda_total"].provenance,
                f"~{context.expected // MiB:,}",
                f"{context.low // MiB:,} to {context.high // MiB:,}",
                f"~{gpu.capacity // MiB:,}",
            )
        )
    yield from table(rows, "<><>>>")
    yield ""
    yield from paragraph(
        "Sizes are in MiB. The context is that of a usual training job, and room is what it "
        "leaves. A measured figure is allocsim's own reading, a public one is someone else's, "
        "and an inferred one follows from such readings. "
        "'allocsim gpus NAME' shows each figure's source."
    )


def details(gpu: Gpu) -> Iterator[str]:
    yield from paragraph(
        gpu.name + (f", also known as {', '.join(gpu.aliases)}" if gpu.aliases else "")
    )
    for section, figures in gpu.figures.items():
        yield from ("", f"[{section}]") if figures else ()
        for name, figure in figures.items():
            text = figure_text(name, figure.value)
            if section == "context" and figure.range.low < figure.range.high:
                text += (
                    f", from {_whole_size(figure.range.low)} to {_whole_size(figure.range.high)}"
                )
            yield from paragraph(f"{name}: {text} ({figure.provenance})")
            yield from paragraph(figure.source, "    ")


def figure_text(name: str, value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_whole_size, value)) or "none"
    if type(value) is int and not name.endswith(_COUNTS):
        return _whole_size(value)
    return str(value).lower()


def _whole_size(size: int) -> str:
    if size > 4 * MiB and size % MiB:
        return f"{size / MiB:,.1f} MiB"
    unit, name = next(
        pair for pair in ((MiB, "MiB"), (KiB, "KiB"), (1, "B")) if size % pair[0] == 0
    )
    return f"{size // unit:,} {name}"
