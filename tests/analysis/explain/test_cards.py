"""nvidia-smi's forms, memory_summary() and bare figures, alone and together."""

import json
import re
import subprocess
import sys

import pytest

import allocsim
from tests.support.cards import bare_context, card_with
from tests.support.commands import flowing
from tests.support.notes import codes, figures

MiB = 1 << 20

TABLE = """\
+-----------------------------------------------------------------------------+
| NVIDIA-SMI 550.1     Driver Version: 550.1     CUDA Version: 12.4           |
|===============================+======================+======================|
|   0  Tesla T4            On   | 00000000:00:04.0 Off |                    0 |
| N/A   40C    P0    26W /  70W |   9400MiB / 15360MiB |     10%      Default |
+-------------------------------+----------------------+----------------------+
|   1  Tesla T4            On   | 00000000:00:05.0 Off |                    0 |
| N/A   40C    P0    26W /  70W |   8205MiB / 15360MiB |     10%      Default |
+-----------------------------------------------------------------------------+
|    0   N/A  N/A       100      C   python train.py                  8200MiB |
|    0   N/A  N/A       101      C   python train.py                   110MiB |
|    0   N/A  N/A         7      G   C:\\new\\Xorg                       90MiB |
|    1   N/A  N/A       101      C   python train.py                  8200MiB |
"""
QUERY = """\
GPU 00000000:00:04.0
    Product Name                          : NVIDIA A100-SXM4-40GB
    MIG Device
        Index                             : 0
        GPU Instance ID                   : 3
        FB Memory Usage
            Total                         : 9856 MiB
            Used                          : 510 MiB
        BAR1 Memory
            Total                         : 16383 MiB
            Used                          : 1 MiB
    FB Memory Usage
        Total                             : 40960 MiB
        Reserved                          : 600 MiB
        Used                              : 530 MiB
        Free                              : 39830 MiB
    BAR1 Memory Usage
        Total                             : 65536 MiB
        Used                              : 2 MiB
    Processes
        GPU instance ID                   : 3
        Process ID                        : 42
            Type                          : C
            Name                          : python
            Used GPU Memory               : 500 MiB
"""
XML = """<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE nvidia_smi_log SYSTEM "a.dtd">
<nvidia_smi_log><gpu id="0"><product_name>NVIDIA A100-SXM4-40GB</product_name>
<mig_devices><mig_device><gpu_instance_id>3</gpu_instance_id>
<fb_memory_usage><total>9856 MiB</total><used>510 MiB</used></fb_memory_usage>
</mig_device></mig_devices>
<fb_memory_usage><total>40960 MiB</total><reserved>600 MiB</reserved><used>530 MiB</used>
<free>39830 MiB</free></fb_memory_usage>
<processes><process_info><gpu_instance_id>3</gpu_instance_id><pid>42</pid><type>C</type>
<process_name>python</process_name><used_memory>500 MiB</used_memory></process_info></processes>
</gpu></nvidia_smi_log>"""
CSV = (
    "index, name, memory.used [MiB], memory.total [MiB]\n0, Tesla T4, 9400 MiB, 15360 "
    "MiB\n1, Tesla T4, 8205 MiB, 15360 MiB\n"
)
SUMMARY = """\
|                  PyTorch CUDA memory summary, device ID 0                 |
|            CUDA OOMs: 0            |        cudaMalloc retries: 2         |
| Allocated memory      |   6000 MiB |   7000 MiB |     20 GiB |     14 GiB |
|       from large pool |   5990 MiB |   6990 MiB |     20 GiB |     14 GiB |
| Active memory         |   6100 MiB |   7000 MiB |     20 GiB |     14 GiB |
| GPU reserved memory   |   8000 MiB |   9000 MiB |   9000 MiB |   1000 MiB |
| Non-releasable memory | 409600 KiB | 819200 KiB |   9000 MiB |      0 B   |
"""


def cards(*inputs):
    return allocsim.explain(*inputs).to_dict()["cards"]


def lines(account):
    """In MiB. Every sum is checked on the way."""
    total = 0
    for line in account.lines:
        total += line.size * (line.sign == "+")
        assert line.sign == "+" or line.size == total, line
    return {line.name: line.size / MiB for line in account.lines}


def test_the_table():
    first, second = cards(TABLE)
    assert (first["name"], first["used_bytes"], second["total_bytes"]) == (
        "Tesla T4",
        9400 * MiB,
        15360 * MiB,
    )
    assert [(p["pid"], p["used_bytes"] // MiB) for p in first["processes"]] == [
        (100, 8200),
        (101, 110),
        (7, 90),
    ]
    assert first["processes"][2]["name"] == "C:\\new\\Xorg"


def test_the_query_and_the_xml_agree():
    (card,) = cards(QUERY)
    assert cards(XML) == [card]
    assert (card["used_bytes"], card["driver_reserve_bytes"]) == (530 * MiB, 600 * MiB)
    assert card["mig"] == [{"instance": 3, "total_bytes": 9856 * MiB, "used_bytes": 510 * MiB}]
    assert card["processes"] == [
        {"pid": 42, "name": "python", "used_bytes": 500 * MiB, "mig_instance": 3}
    ]


@pytest.mark.parametrize(
    "text", [CSV, CSV.replace(" MiB,", ",").replace(" MiB\n", "\n"), CSV.replace(", ", ";")]
)
def test_the_csv(text):
    assert cards(text) == [card | {"processes": []} for card in cards(TABLE)]


@pytest.mark.parametrize("text", [TABLE, QUERY, XML, CSV])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("$ nvidia-smi\n" + re.sub(" +", " ", text) + "\nthanks!").encode(),
    ],
    ids=["powershell", "forum"],
)
def test_as_people_save_and_paste_it(save, text, resave):
    assert cards(save(resave(text))) == cards(text)


def test_the_older_table_and_windows():
    old = TABLE.replace("N/A  N/A", "").replace("8200MiB |", "N/A     |")
    assert [(p["pid"], p["used_bytes"]) for p in cards(old)[1]["processes"]] == [(101, None)]


def test_of_several_readings_the_fullest_is_kept():
    assert cards(TABLE.replace("9400", "100") + TABLE)[0]["used_bytes"] == 9400 * MiB


def test_a_summary_and_the_table_are_reconciled_line_by_line():
    (finding, other_card) = allocsim.explain(SUMMARY + TABLE).findings
    process, card = map(lines, finding.accounts)
    assert process == {
        "allocated": 6000,
        "awaiting_streams": 100,
        "stranded": 400,
        "releasable": 1500,
        "reserved": 8000,
        "context": 105,
        "libraries": 95,
        "unexplained": 0,
        "nvidia_smi": 8200,
    }
    assert card == {
        "this_process": 8200,
        "sibling_contexts": 110,
        "other_processes": 90,
        "unexplained": 1000,
        "used": 9400,
        "driver_reserve": 388,
        "free": 5572,
        "total": 15360,
    }
    assert figures(finding.notes, "nvidia_smi.sibling_contexts")["size"] == 110 * MiB
    assert other_card.figures.device == 1


def test_a_process_can_be_named():
    finding = allocsim.explain(TABLE, reserved="8000MiB", pid=101).findings[0]
    assert (finding.figures.device, finding.figures.process) == (1, 8200 * MiB)
    with pytest.raises(allocsim.InputError, match="lists no process 5"):
        allocsim.explain(TABLE, pid=5)


def test_a_trace_and_nvidia_smi(pytestconfig):
    trace = pytestconfig.rootpath / "traces/training.pickle.gz"
    (finding,) = allocsim.explain(trace, nvidia_smi="12500MiB", gpu="t4").findings
    found = lines(finding.accounts[0])
    most = allocsim.replay(trace, gpu="t4").gpu.context.high / MiB
    assert found["committed"] == 11760
    assert found["unexplained"] == pytest.approx(12500 - 11760 - most, abs=2)


def test_what_is_left_over_is_never_folded_into_the_context():
    (finding,) = allocsim.explain(reserved="8466MiB", nvidia_smi="9719MiB", gpu="t4").findings
    most = allocsim.find_gpu("t4").context.high / MiB
    assert lines(finding.accounts[0])["unexplained"] == pytest.approx(1253 - most, abs=2)
    assert "nvidia_smi.eager_loading" in codes(finding.notes)
    (finding,) = allocsim.explain(reserved="8466MiB", nvidia_smi="8000MiB").findings
    assert lines(finding.accounts[0])["unexplained"] == -466


@pytest.mark.parametrize(
    ("given", "step"),
    [("allocated", "add_row"), ("reserved", "add_row"), ("nvidia_smi", "add_reserved")],
)
def test_one_figure_alone_says_what_to_add(given, step):
    (finding,) = allocsim.explain(**{given: "2GiB"}).findings
    assert codes(finding.notes, "next_step") == [f"nvidia_smi.{step}"]


def test_standard_input_and_a_message_as_the_argument(command_line, pytestconfig):
    assert "GPU 0 (Tesla T4) has 9,400 MiB" in command_line("explain", input=TABLE.encode())
    assert "Cause: unknown" in command_line("explain", "RuntimeError: CUDA error: out of memory")
    trace = (pytestconfig.rootpath / "traces/k10.csv").read_bytes()
    assert command_line("explain", "-", input=trace).startswith("The job peaks at")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["pyproject.toml"], "nothing in it is recognised; explain understands"),
        (["absent"], "can't be read"),
        (["--reserved", "8466"], "write its unit"),
        (["--allocated", "2GiB", "--reserved", "1GiB"], "can't be more than reserved"),
        (["traces/k10.csv"] * 2, "one trace at a time"),
    ],
)
def test_refusals(command_line, arguments, cause):
    assert cause in command_line("explain", *arguments, status=2, stdin=subprocess.DEVNULL)


def test_damaged_xml():
    with pytest.raises(allocsim.InputError, match="XML"):
        allocsim.explain(XML[:400])


def test_with_no_input_it_explains_this_machines_card(plug_in, command_line):
    plug_in(gpu := card_with())
    holder = (
        "import ctypes; ctypes.CDLL('libcuda.so.1').cudaSetDevice(0); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder], **pipes) as process:
        process.stdout.readline()
        answer = json.loads(command_line("explain", "--json", stdin=subprocess.DEVNULL))
        process.communicate(b"\n")
    (found,) = answer["cards"][0]["processes"]
    assert (found["pid"], found["used_bytes"]) == (process.pid, bare_context(gpu))


def test_a_logs_text_cannot_drive_the_terminal(command_line):
    text = command_line(
        "explain", input=TABLE.replace("python train.py", "\x1b]0;x\x07\u202e").encode()
    )
    assert "\\x1b]0;x\\x07\\u202e" in flowing(text)


@pytest.mark.parametrize("kind", ["  C  ", "C+G  "])
def test_this_process_is_the_nearest_on_any_card(kind):
    table = TABLE.replace("train.py                  8200MiB", "serve.py  40000MiB", 1)
    table = table.replace("101      C  ", f"101    {kind}")
    first = allocsim.explain(table, reserved="8000MiB").findings[0]
    assert (first.figures.device, first.figures.process) == (1, 8200 * MiB)
    assert figures(first.notes, "nvidia_smi.process_by_size") == {"pid": 101}


def test_device_and_pid_choose_the_card():
    assert [f.figures.device for f in allocsim.explain(TABLE, device=1).findings] == [1]
    assert allocsim.explain(TABLE, pid=101).findings[0].figures.device == 1
    with pytest.raises(allocsim.InputError, match="no GPU 7"):
        allocsim.explain(TABLE, device=7, reserved="1GiB")


def test_processes_from_another_query_find_their_card():
    gpus = "index, uuid, memory.used [MiB]\n0, GPU-a, 9000 MiB\n1, GPU-b, 9010 MiB\n"
    apps = "gpu_uuid, pid, used_gpu_memory [MiB]\nGPU-b, 222, 9000 MiB\n"
    for inputs in ((gpus, apps), (apps, gpus)):
        assert [len(card["processes"]) for card in cards(*inputs)] == [0, 1]
    with pytest.raises(allocsim.InputError, match="which GPU process 222 is on"):
        cards(gpus, "pid, used_gpu_memory [MiB]\n222, 9000 MiB\n")


def test_readings_in_a_loop_are_not_more_cards_or_processes():
    times = [f"2024/05/01 10:00:0{second}.00{gpu}" for second in range(3) for gpu in range(2)]
    used = "\n".join(f"{time}, {index} MiB" for index, time in enumerate(times))
    found = cards("timestamp, memory.used [MiB]\n" + used)
    assert [card["used_bytes"] for card in found] == [4 * MiB, 5 * MiB]
    (card,) = cards("pid, used_gpu_memory [MiB]\n7, 1 MiB\n7, 9 MiB\n7, 2 MiB")
    assert [process["used_bytes"] for process in card["processes"]] == [9 * MiB]


def test_a_query_with_its_hosts_name_on_each_line():
    assert cards("".join(f"node1: {line}\n" for line in QUERY.splitlines())) == cards(QUERY)


def test_the_fullest_summary_counts():
    later = SUMMARY.replace("8000 MiB", "6500 MiB")
    assert allocsim.explain(SUMMARY + later).findings[0].figures.reserved == 8000 * MiB


def test_a_message_that_lists_no_process_gets_the_tables():
    message = (
        "CUDA out of memory. Tried to allocate 256.00 MiB (GPU 0; 14.74 GiB total capacity; 6.00 "
        "GiB already allocated; 100.00 MiB free; 6.10 GiB reserved in total by PyTorch)"
    )
    assert allocsim.explain(message, TABLE).findings[0].figures.other_process == 8400 * MiB


def test_a_summary_is_read_without_its_title():
    cut = SUMMARY[SUMMARY.index("Allocated memory") :]
    assert lines(allocsim.explain(cut).findings[0].accounts[0])["stranded"] == 400


@pytest.mark.parametrize(("used", "is_sought"), [(148, False), (3000, True)])
def test_unlisted_memory_is_sought_only_where_it_matters(used, is_sought):
    table = TABLE.replace("9400MiB", f"{8400 + used}MiB")
    steps = [note.code for note in allocsim.explain(table, device=0).findings[0].notes]
    assert ("nvidia_smi.find_holder" in steps) == is_sought
