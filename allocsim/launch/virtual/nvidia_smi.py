"""A program that stands in for nvidia-smi under ``run``, as some scripts size their work by it.

It asks the virtual GPU's NVML, and is started by its path so that nothing else has to load.
"""

import argparse

import pynvml

_UNITS = {"memory": "MiB", "utilization": "%"}


def _fields_of(index: int) -> dict[str, object]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
    sizes = ("total", "reserved", "used", "free")
    return {
        **dict.fromkeys(("name", "gpu_name"), pynvml.nvmlDeviceGetName(card)),
        **dict.fromkeys(("uuid", "gpu_uuid"), pynvml.nvmlDeviceGetUUID(card)),
        **{f"memory.{name}": getattr(memory, name) >> 20 for name in sizes},
        **dict.fromkeys(("utilization.gpu", "utilization.memory"), 0),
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
        pairs = zip(names, ends, strict=True)
        print(*(f"{card[n]}{end}" if n in card else "[N/A]" for n, end in pairs), sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in (["--query-gpu"], ["--query-compute-apps"], ["--format"], ["-i", "--id"]):
        parser.add_argument(*names, default="")
    for names in (["-L", "--list-gpus"], ["-q", "--query"]):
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
    for card in cards:
        if given.list_gpus:
            print(f"GPU {card['index']}: {card['name']} (UUID: {card['uuid']})")
        elif given.query:
            print(f"GPU {card['index']}\n    FB Memory Usage")
            for size in ("Total", "Reserved", "Used", "Free"):
                print(f"        {size:<34}: {card[f'memory.{size.lower()}']} MiB")
        else:
            used, total = card["memory.used"], card["memory.total"]
            print(f"| {card['index']:>3}  {card['name']} | {used:>7}MiB / {total:>6}MiB |")


if __name__ == "__main__":
    main()
