"""What ``allocsim run`` adds to a recording, and what that leaves uncertain."""

from collections.abc import Iterator, Mapping
from typing import Any

from allocsim._util.text import count_of, printable
from allocsim.trace import DeviceTrace, Op, VirtualRunInfo
from allocsim.trace.readers import fields

_INVENTED = {
    "chosen": "Tokens, experts or other picks were spread evenly, and read at {}.",
    "guessed": "Values were made up, as if each unknown number were 1, and read at {}. If a size "
    "or a branch depends on one, the real job can need more.",
    "zero": "An operator read 0 for a count that a kernel would give, at {}. The real job is "
    "likely to need more.",
}


def read_virtual_run(record: Mapping[str, Any]) -> VirtualRunInfo:
    invented = fields.field(record, "invented", dict)
    return VirtualRunInfo(
        steps=fields.amount(record, "steps"),
        was_stopped=fields.field(record, "was_stopped", bool),
        planned_steps=fields.optional_amount(record, "planned_steps"),
        gpus=fields.amount(record, "gpus"),
        lag=fields.amount(record, "lag"),
        communicators=fields.bounded(record.get("communicators"), "'communicators'", most=1 << 16),
        nccl_ran_out=bool(fields.optional(record, "nccl_ran_out", bool)),
        workspaces=_sizes(fields.field(record, "workspaces", list)),
        optional_workspaces=_sizes(fields.optional(record, "optional_workspaces", list) or []),
        invented={
            kind: tuple(
                fields.checked(line, str, "a line") for line in fields.field(invented, kind, list)
            )
            for kind in _INVENTED
        },
    )


def _sizes(sizes: list[Any]) -> tuple[int, ...]:
    return tuple(fields.bounded(size, "a workspace") for size in sizes)


def assumptions_about(virtual_run: VirtualRunInfo, device_trace: DeviceTrace) -> Iterator[str]:
    if virtual_run.was_stopped:
        yield (
            f"The run was stopped after {count_of(virtual_run.steps, 'optimizer step')}. Longer batches "
            "or an evaluation later on can need more."
        )
    if virtual_run.gpus > 1:
        yield (
            f"This is the first of {virtual_run.gpus:,} ranks, which are taken to be alike. NCCL's own "
            f"memory, for {count_of(virtual_run.communicators, 'group')}, is part of the context's "
            "range; an all-to-all has been seen to take 3.3 GB."
        )
    if device_trace.count(Op.FREE_LATER):
        yield f"Work on another stream is taken to last {virtual_run.lag:,} kernel launches."
    for kind, lines in virtual_run.invented.items():
        if lines:
            yield _INVENTED[kind].format(printable(", ".join(lines)))
