"""A program that stands in for nvidia-smi under ``run``, as some scripts size their work by it.

It asks the virtual GPU's NVML, and is started by its path so that nothing else has to load.
"""

import argparse
from xml.etree import ElementTree

import pynvml

_SIZES = ("total", "reserved", "used", "free")
_UNITS = {"memory": "MiB", "utilization": "%", "fan": "%", "power": "W", "clocks": "MHz"}
# By the start of a field's name. They are made up, so that a script's logging can parse them.
_IDLE = {"utilization": 0, "temperature": 30, "fan": 0, "power": 50, "clocks": 1410}


def _fields_of(index: int) -> dict[str, object]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
    return {
        **dict.fromkeys(("name", "gpu_name"), pynvml.nvmlDeviceGetName(card)),
        **dict.fromkeys(("uuid", "gpu_uuid"), pynvml.nvmlDeviceGetUUID(card)),
        **{f"memory.{name}": getattr(memory, name) >> 20 for name in _SIZES},
        "driver_version": pynvml.nvmlSystemGetDriverVersion(),
        "index": index,
        "count": pynvml.nvmlDeviceGetCount(),
        "compute_cap": "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(card)),
    }


def _print_query(names: list[str], form: str, cards: list[dict[str, object]]) -> None:
    units = [_UNITS.get(name.partition(".")[0]) for name in names]
    if "noheader" not in form:
        print(*(f"{n} [{u}]" if u else n for n, u in zip(names, units, strict=True)), sep=", ")
    ends = [f" {unit}" if unit and "nounits" not in form else "" for unit in units]
    for card in cards:
        values = (card.get(name, _IDLE.get(name.partition(".")[0], "[N/A]")) for name in names)
        print(*(f"{value}{end}" for value, end in zip(values, ends, strict=True)), sep=", ")


def _print_xml(cards: list[dict[str, object]]) -> None:
    log = ElementTree.Element("nvidia_smi_log")
    for card in cards:
        gpu = ElementTree.SubElement(log, "gpu")
        ElementTree.SubElement(gpu, "product_name").text = str(card["name"])
        memory = ElementTree.SubElement(gpu, "fb_memory_usage")
        for size in _SIZES:
            ElementTree.SubElement(memory, size).text = f"{card[f'memory.{size}']} MiB"
    ElementTree.dump(log)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in (["--query-gpu"], ["--query-compute-apps"], ["--format"], ["-i", "--id"]):
        parser.add_argument(*names, default="")
    for names in (["-L", "--list-gpus"], ["-q", "--query"], ["-x", "--xml-format"]):
        parser.add_argument(*names, action="store_true")
    given, _ = parser.parse_known_args()
    pynvml.nvmlInit()
    cards = list(map(_fields_of, range(pynvml.nvmlDeviceGetCount())))
    chosen = {*given.id.split(",")}
    cards = [c for c in cards if not given.id or chosen & {str(c["index"]), c["uuid"]}]
    if query := given.query_gpu or given.query_compute_apps:
        names = [name.strip() for name in query.split(",")]
        _print_query(names, given.format, cards if given.query_gpu else [])
        return
    if given.xml_format:
        _print_xml(cards)
        return
    for card in cards:
        if given.list_gpus:
            print(f"GPU {card['index']}: {card['name']} (UUID: {card['uuid']})")
        elif given.query:
            print(f"GPU {card['index']}\n    FB Memory Usage")
            for size in _SIZES:
                print(f"        {size.title():<34}: {card[f'memory.{size}']} MiB")
        else:
            used, total = card["memory.used"], card["memory.total"]
            print(f"| {card['index']:>3}  {card['name']} | {used:>7}MiB / {total:>6}MiB |")


if __name__ == "__main__":
    main()
