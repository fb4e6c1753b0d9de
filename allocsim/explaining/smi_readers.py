"""nvidia-smi's table, its -q text, its XML and its CSV, wherever in a text they stand."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from xml.etree import ElementTree

from allocsim.errors import InputError
from allocsim.explaining.smi import CardState, Process, Slice
from allocsim.nvml import Nvml
from allocsim.sizes import MiB

_LONGEST_LINE = 400
_AMOUNT = re.compile(r"([0-9]{1,9}) ?(?:mi?b)?", re.IGNORECASE)

_CARD_ROW = re.compile(
    r"\| *(\d{1,3}) +([^|]*?) +(?:on|off|wddm|tcc|mcdm|n/a) *\| *[0-9a-f]{4,8}:[0-9a-f]{2}:",
    re.IGNORECASE,
)
_MEMORY_CELL = re.compile(r"\| *(\d{1,9}) ?Mi?B */ *(\d{1,9}) ?Mi?B *\|")
_SLICE_ROW = re.compile(
    r"\| *(\d{1,3}) +(\d{1,3}) +\d{1,3} +\d{1,3} *\| *(\d{1,9})MiB */ *(\d{1,9})MiB"
)
_PROCESS_ROW = re.compile(
    r"\| *(\d{1,3}) +(?:(N/A|\d{1,3}) +(?:N/A|\d{1,3}) +)?(\d{1,10}) +([CGMO](?:\+[CG])?) "
    r"+(.*?) +(\d{1,9} ?Mi?B|N/A) *\|"
)
_QUERY_CARD = re.compile(r"\s*GPU [0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d\s*")
_CSV_HEADER = re.compile(r"memory\.(?:used|total|free)|used_(?:gpu_)?memory", re.IGNORECASE)


def cards_in(text: str) -> list[CardState]:
    if not any(clue in text for clue in ("MiB", "MB", "emory.", "Not Supported")):
        return []
    lines = [line for line in text.splitlines() if len(line) < _LONGEST_LINE]
    return merged([*_table(lines), *_query(lines), *_xml(text), *_csv(lines)])


def merged(readings: Iterable[CardState]) -> list[CardState]:
    """Of several readings of a card the fullest is kept, and the others fill in what it lacks."""
    cards: dict[int, CardState] = {}
    for reading in sorted(readings, key=lambda card: -(card.used or 0)):
        card = cards.setdefault(reading.index, reading)
        card.driver_reserve = _either(card.driver_reserve, reading.driver_reserve)
        card.name = max(card.name, reading.name, key=lambda name: ("..." not in name, len(name)))
        if reading.used in (card.used, None):
            card.total, card.free = (
                _either(card.total, reading.total),
                _either(card.free, reading.free),
            )
            card.processes = card.processes or reading.processes
    return sorted(cards.values(), key=lambda card: card.index)


def _either(first: int | None, second: int | None) -> int | None:
    return second if first is None else first


def _amount(text: str | None) -> int | None:
    found = _AMOUNT.fullmatch((text or "").strip())
    return int(found[1]) * MiB if found else None


def _number(text: str | None) -> int | None:
    return int(found[0]) if (found := re.fullmatch("[0-9]{1,10}", (text or "").strip())) else None


def _table(lines: Iterable[str]) -> Iterator[CardState]:
    latest: dict[int, CardState] = {}
    found: list[CardState] = []
    card = None  # The one whose memory row comes next.

    def card_numbered(index: str) -> CardState:
        if int(index) not in latest:
            found.append(latest.setdefault(int(index), CardState(int(index))))
        return latest[int(index)]

    for line in (" ".join(line.split()) for line in lines if "|" in line):
        if row := _CARD_ROW.search(line):
            card = latest[int(row[1])] = CardState(int(row[1]), row[2])
            found.append(card)
        elif row := _SLICE_ROW.search(line):
            piece = Slice(int(row[2]), _amount(row[4]), _amount(row[3]))
            _add_slice(card_numbered(row[1]), piece)
        elif card and (cell := _MEMORY_CELL.search(line)):
            card.used, card.total = _amount(cell[1]), _amount(cell[2])
            card = None
        elif row := _PROCESS_ROW.search(line):
            process = Process(int(row[3]), row[5], _amount(row[6]), "G" in row[4], _number(row[2]))
            card_numbered(row[1]).processes.append(process)
    return iter(found)


def _add_slice(card: CardState, piece: Slice) -> None:
    """Compute instances share their GPU instance's memory, and each repeats its figures."""
    if not card.slices or card.slices[-1].instance != piece.instance:
        card.slices.append(piece)


def _query(lines: Iterable[str]) -> Iterator[CardState]:
    cards: list[CardState] = []
    numbers: dict[str, int] = {}
    section, instance = "", None
    for line in lines:
        if _QUERY_CARD.fullmatch(line):
            cards.append(CardState(numbers.setdefault(line.strip(), len(numbers))))
            section, instance = "", None
        elif cards:
            key, colon, value = (part.strip() for part in line.partition(":"))
            section = section if colon else key
            if key.lower() == "gpu instance id":
                instance = _number(value)
            instance = _take_query_row(cards[-1], section, key, value, instance)
    return iter(cards)


def _take_query_row(
    card: CardState, section: str, key: str, value: str, instance: int | None
) -> int | None:
    """A MIG device's figures come after its instance's id, and the whole card's after them."""
    if key == "Product Name":
        card.name = value
    elif section == "FB Memory Usage" and instance is not None:
        if key == "Total":
            _add_slice(card, Slice(instance, _amount(value), None))
        elif key == "Used" and card.slices:
            card.slices[-1] = replace(card.slices[-1], used=_amount(value))
    elif section == "FB Memory Usage" and key in ("Total", "Reserved", "Used", "Free"):
        setattr(card, key.lower().replace("reserved", "driver_reserve"), _amount(value))
    elif key == "Process ID" and (pid := _number(value)) is not None:
        card.processes.append(Process(pid, "", None, instance=instance))
    elif section == "Processes" and card.processes:
        last = card.processes[-1]
        card.processes[-1] = replace(
            last,
            is_graphics="G" in value if key == "Type" else last.is_graphics,
            name=value if key == "Name" else last.name,
            used=_amount(value) if key == "Used GPU Memory" else last.used,
        )
    return None if section.startswith("BAR1") else instance


def _xml(text: str) -> Iterator[CardState]:
    # From the root on, which leaves out the declared encoding and any document type.
    for document in text.split("<nvidia_smi_log>")[1:]:
        parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(["end"])
        try:
            parser.feed("<nvidia_smi_log>" + document.partition("</nvidia_smi_log>")[0])
            gpus = [event[-1] for event in parser.read_events()]
        except ElementTree.ParseError as error:
            raise InputError(f"nvidia-smi's XML is damaged: {error}") from None
        elements = [
            gpu for gpu in gpus if isinstance(gpu, ElementTree.Element) and gpu.tag == "gpu"
        ]
        if not elements:
            raise InputError("nvidia-smi's XML stops before the end of its first GPU")
        yield from map(_xml_card, range(len(elements)), elements)


def _xml_card(index: int, gpu: ElementTree.Element) -> CardState:
    def memory(element: ElementTree.Element, name: str) -> int | None:
        return _amount(element.findtext(f"fb_memory_usage/{name}"))

    total, used, reserve, free = (memory(gpu, n) for n in ("total", "used", "reserved", "free"))
    card = CardState(index, gpu.findtext("product_name", "").strip(), total, used, reserve, free)
    for device in gpu.iterfind("mig_devices/mig_device"):
        instance = _number(device.findtext("gpu_instance_id")) or 0
        _add_slice(card, Slice(instance, memory(device, "total"), memory(device, "used")))
    card.processes = [
        Process(
            _number(info.findtext("pid")) or 0,
            info.findtext("process_name", "").strip(),
            _amount(info.findtext("used_memory")),
            "G" in info.findtext("type", ""),
            _number(info.findtext("gpu_instance_id")),
        )
        for info in gpu.iterfind("processes/process_info")
    ]
    return card


def _csv(lines: Iterable[str]) -> Iterator[CardState]:
    """``--query-gpu`` and ``--query-compute-apps``, with their header."""
    names: list[str] = []
    delimiter, rows = ",", 0
    apps: dict[str, CardState] = {}
    numbers: dict[str, int] = {}
    for line in lines:
        if _CSV_HEADER.search(line) and "=" not in line and "<" not in line:
            delimiter, rows = max(",;\t", key=line.count), 0
            names = [re.sub(r" ?\[.*", "", cell).lower() for cell in _cells(line, delimiter)]
            continue
        if not names or not line.strip():
            continue
        cells = _cells(line, delimiter)
        row = dict(zip(names, cells, strict=False)) if len(cells) == len(names) else {}
        identity = next(
            (row[k] for k in ("uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id") if k in row), ""
        )
        sizes = [
            _amount(row.get(f"memory.{name}")) for name in ("total", "used", "reserved", "free")
        ]
        if (pid := _number(row.get("pid"))) is not None:
            used = _amount(row.get("used_gpu_memory", row.get("used_memory")))
            card = apps.setdefault(identity, CardState(numbers.setdefault(identity, len(numbers))))
            card.processes.append(Process(pid, row.get("process_name", row.get("name", "")), used))
        elif any(size is not None for size in sizes):
            index = (
                _either(
                    _number(row.get("index")), numbers.get(identity, rows) if identity else rows
                )
                or 0
            )
            numbers[identity] = index
            yield CardState(index, row.get("name", row.get("gpu_name", "")), *sizes)  # type: ignore[arg-type]
            rows += 1
        else:
            names = []
    yield from apps.values()


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]


def cards_now() -> list[CardState]:
    """This machine's, through NVML."""
    nvml, cards = Nvml(), []
    for index, meter in nvml.cards().items():
        card = CardState(index, nvml.ask("nvmlDeviceGetName", meter.card) or "")
        if sample := meter.read():
            card.total, card.used, card.free = sample.total, sample.used, sample.free
            card.driver_reserve = sample.driver_reserve
        graphics = nvml.processes(meter.card, "Graphics")
        for pid, used in (nvml.processes(meter.card) | graphics).items():
            name = nvml.ask("nvmlSystemGetProcessName", pid) or ""
            card.processes.append(Process(pid, name, used, pid in graphics))
        cards.append(card)
    return cards
