"""Reading every input, and reconciling their findings with each other."""

import os
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from allocsim._util.notes import assumption, statement
from allocsim._util.sizes import GiB, Size, parse_memory
from allocsim._util.text import quote
from allocsim.analysis.explain.card_finding import of_card, own_process, with_processes
from allocsim.analysis.explain.explanation import Explanation, Finding
from allocsim.analysis.explain.inputs import UNDERSTOOD, Inputs, why_unknown
from allocsim.analysis.explain.message_finding import of_message
from allocsim.analysis.explain.parsers.card_state import CardState
from allocsim.analysis.explain.parsers.nvidia_smi import cards_now
from allocsim.analysis.explain.process_finding import AllocatorTotals, of_process, of_row_alone
from allocsim.analysis.explain.status_finding import of_budget, with_history
from allocsim.analysis.explain.trace_finding import of_device, totals_of
from allocsim.analysis.replay import DeviceResult, Result, replay
from allocsim.analysis.replay.job_context import context_on
from allocsim.errors import InputError, UnknownGpuError, within
from allocsim.models.gpus import Gpu, GpuOrName
from allocsim.models.gpus.catalog import find_or_guess_gpu, profile_of, shipped_profile
from allocsim.trace import Trace
from allocsim.trace.readers.source import Progress

Input = str | bytes | Trace | os.PathLike[str]

_RANKS_DIFFER_BY = 2 * GiB


def explain(
    *inputs: Input,
    allocated: Size | None = None,
    reserved: Size | None = None,
    nvidia_smi: Size | None = None,
    gpu: GpuOrName | None = None,
    capacity: Size | None = None,
    pid: int | None = None,
    device: int | None = None,
    progress: Progress | None = None,
) -> Explanation:
    """Work out what was given, and explain it. With nothing, explain this machine's cards.

    Args:
        inputs: Text, files and at most one trace, which are reconciled with each other. A string
            is text, unless it holds nothing recognisable and names a file.
        allocated: ``torch.cuda.memory_allocated()``.
        reserved: ``torch.cuda.memory_reserved()``.
        nvidia_smi: The process's figure in nvidia-smi.
        gpu: The card, where the input doesn't name it. A size such as ``"8GiB"`` will do.
        capacity: The memory that the job can have, in place of the card's.
        pid: Which of nvidia-smi's processes the allocator's figures belong to.
        device: Only this GPU: of a trace, or else of nvidia-smi, or else of the messages.
    """
    with within("capacity"):
        room = None if capacity is None else parse_memory(capacity)
    given = _given(allocated, reserved, nvidia_smi)
    parsed = Inputs()
    for each in inputs:
        _add(parsed, each, progress)
    if not inputs and given == (None, None):
        parsed.readings = cards_now()
        if not parsed.cards:
            raise InputError(f"there is no input, and NVML finds no GPU here; {UNDERSTOOD}")
    try:
        profile = None if gpu is None else find_or_guess_gpu(gpu, room)
    except UnknownGpuError:
        if parsed.trace is not None or not (parsed.failures or parsed.cards):
            raise
        # A message or a table has figures of its own, which are worth an answer.
        answer = _Explainer(parsed, None, room, pid, device).run(*given)
        first, *rest = answer.findings
        unused = assumption("message.card_not_used", name=quote(str(gpu)))
        return replace(answer, findings=[first.with_notes(unused), *rest])
    return _Explainer(parsed, profile, room, pid, device).run(*given)


def _add(parsed: Inputs, given: Input, progress: Progress | None) -> None:
    if isinstance(given, Trace):
        parsed.add_trace(given)
    elif isinstance(given, os.PathLike | bytes):
        parsed.add_file(given, progress)
    elif not parsed.add_text(given):
        if not os.path.isfile(given):  # noqa: PTH113 (Path raises on odd names)
            raise InputError(why_unknown(given, "the text"))
        parsed.add_file(Path(given), progress)


def _given(
    allocated: Size | None, reserved: Size | None, smi: Size | None
) -> tuple[AllocatorTotals | None, int | None]:
    sizes = {}
    for name, size in (("allocated", allocated), ("reserved", reserved), ("nvidia-smi", smi)):
        with within(name):
            sizes[name] = None if size is None else parse_memory(size)
    live, held = sizes["allocated"], sizes["reserved"]
    if live is not None and held is not None and live > held:
        raise InputError("allocated can't be more than reserved, which includes it")
    return AllocatorTotals.of(live, held), sizes["nvidia-smi"]


class _Explainer:
    def __init__(
        self,
        parsed: Inputs,
        gpu: Gpu | None,
        capacity: int | None,
        pid: int | None,
        device: int | None,
    ) -> None:
        self._parsed, self._gpu, self._pid, self._device = parsed, gpu, pid, device
        self._capacity = capacity
        self._cards = self._chosen(parsed.cards)
        self._unclaimed = {card.index: card for card in self._cards}
        if pid is not None and not any(p.pid == pid for c in parsed.cards for p in c.processes):
            raise InputError(f"nvidia-smi's output lists no process {pid}")

    def _chosen(self, cards: list[CardState]) -> list[CardState]:
        if self._device is None or self._parsed.trace is not None:
            return cards
        chosen = [card for card in cards if card.index == self._device]
        if cards and not chosen:
            raise InputError(f"nvidia-smi's output has no GPU {self._device}")
        return chosen

    def _is_chosen(self, device: int | None) -> bool:
        """Whether ``--device`` lets a message or a summary through.

        Beside nvidia-smi's output, the option is nvidia-smi's number and says nothing of these.
        """
        return bool(self._cards) or None in (device, self._device) or device == self._device

    def run(self, totals: AllocatorTotals | None, smi: int | None) -> Explanation:
        parsed = self._parsed
        findings = list(self._of_failures())
        result = None
        if parsed.trace is not None:
            result = replay(
                parsed.trace, gpu=self._gpu, capacity=self._capacity, device=self._device
            )
            findings += self._of_trace(result, smi)
        for summary in (each for each in parsed.summaries if self._is_chosen(each.device)):
            held = AllocatorTotals(
                summary.device, summary.allocated, summary.reserved, tuple(summary.lines())
            )
            findings.append(with_history(self._reconciled(held, smi), summary))
        findings += map(of_budget, parsed.budgets)
        if totals is not None:
            findings.append(self._reconciled(totals, smi))
        elif smi is not None and not (result or parsed.summaries):
            findings.append(of_row_alone(smi, self._gpu))
        findings += self._of_other_cards()
        if not findings:
            raise InputError(f"the input has nothing on GPU {self._device}")
        if parsed.has_traceback and not parsed.failures:
            findings[0] = findings[0].with_notes(statement("message.other_error"))
        return Explanation(findings, parsed.cards, result)

    def _profile(self, card: CardState | None) -> Gpu | None:
        return self._gpu or (shipped_profile(card.name, card.total or 0) if card else None)

    def _card_for(self, device: int | None, held: int) -> CardState | None:
        """The card of the process whose allocator holds so much.

        A program numbers only the GPUs that it can see, so its own number only breaks ties.
        """
        owners = [(own_process(card, held, self._pid), card) for card in self._cards]
        sizes = [(own.used or 0, card) for own, card in owners if own]
        if sizes and self._pid is not None:
            return max(sizes, key=itemgetter(0))[1]
        sizes.sort(key=itemgetter(0))
        alike = [card for size, card in sizes if size <= sizes[0][0] + _RANKS_DIFFER_BY]
        choices = alike or [c for c in self._cards if (c.used or 0) >= held] or self._cards
        return next((card for card in choices if card.index == device), next(iter(choices), None))

    def _of_other_cards(self) -> list[Finding]:
        owners = [
            (own_process(card, 0, self._pid) if self._pid else None, card)
            for card in self._unclaimed.values()
        ]
        owners.sort(
            key=lambda o: (-(o[0].used or 0) if o[0] else 1, -(o[1].used or 0) / (o[1].total or 1))
        )
        return [of_card(card, self._parsed.cards, own, self._profile(card)) for own, card in owners]

    def _of_failures(self) -> Iterator[Finding]:
        for message, count in self._parsed.failures.items():
            if not self._is_chosen(message.device):
                continue
            card = next((c for c in self._cards if c.index == message.device), None)
            card = card or self._card_for(None, message.reserved or 0)
            filled = with_processes(message, card, self._pid) if card else message
            gpu = profile_of("card", self._capacity) if self._capacity else self._profile(card)
            finding = replace(of_message(filled, gpu), times_seen=count)
            yield finding.with_notes(*[assumption("message.same_processes")] * (filled != message))

    def _of_trace(self, result: Result, smi: int | None) -> Iterator[Finding]:
        devices = [result.worst, *(each for each in result.devices if each is not result.worst)]
        for device in devices:
            finding = of_device(result, device, self._gpu, self._capacity)
            measured = None if device.what_if or device.oom else device.measured_nvidia_smi
            row = smi if device is result.worst and smi is not None else measured
            if row is None and not self._parsed.cards:
                yield finding
                continue
            beside = self._reconciled(totals_of(device), row, device)
            is_measured = bool(row) and row == measured
            own, *above = beside.accounts
            yield replace(
                finding,
                figures=replace(finding.figures, process=beside.figures.process),
                accounts=(replace(own, heading=finding.accounts[0].heading), *above),
            ).with_notes(*beside.notes, *[assumption("nvidia_smi.same_moment")] * (not is_measured))

    def _reconciled(
        self, totals: AllocatorTotals, smi: int | None, device: DeviceResult | None = None
    ) -> Finding:
        """An allocator's totals, carried up through its process's row to its card's total."""
        held = totals.lines[-1].size
        card = self._card_for(totals.device, held)
        gpu = self._profile(card) or (device.machine.gpu if device else None)
        if gpu and device:
            gpu = replace(gpu, job_context=context_on(gpu, device.trace, device.model.overheads))
        if card is None:
            return of_process(totals, smi, gpu)
        own = own_process(card, held if smi is None else smi, self._pid)
        guesses = []
        row = smi if smi is not None else own.used if own else None
        if row is None and card.used is not None:
            row = card.used - sum(process.used or 0 for process in card.processes)
            if row < held:
                row = (
                    max(process.used or 0 for process in card.processes)
                    if card.processes
                    else card.used
                )
            guesses.append(assumption("nvidia_smi.no_process_matches"))
        elif (
            own
            and self._pid is None
            and sum(not p.is_graphics for c in self._cards for p in c.processes) > 1
        ):
            guesses.append(assumption("nvidia_smi.process_by_size", pid=own.pid))
        self._unclaimed.pop(card.index, None)
        process = of_process(totals, row, gpu, is_own_row=True)
        whole = of_card(card, self._parsed.cards, own, gpu)
        card_figures = {
            name: getattr(whole.figures, name)
            for name in ("device", "total", "free", "other_process")
        }
        return replace(
            process,
            figures=replace(process.figures, **card_figures),
            accounts=process.accounts + whole.accounts,
        ).with_notes(*(note for note in whole.notes if note.kind == "next_step"), *guesses)
