"""RMM's log and lifetime tables. test_plain_csv.py covers the forms that all tables may take."""

import pytest

import allocsim
from tests.support.notes import figures
from tests.support.programs import MiB

HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
LOG = HEADER + (
    "7,23:59:59.000001,allocate,0x7f0000000000,3000000,0x0\n"
    "7,23:59:59.000002,allocate,(nil),0,0x0\n"
    "8,23:59:59.900000,allocate,0x7f0000400000,600,0x55aa\n"
    "7,00:00:00.000001,free,0x7f0000000000,3000000,0x55aa\n"
    "7,00:00:00.000002,allocate,0x7f0000000000,100,0x1\n"
)
TABLE = "id,lower,upper,size\na,0,4,100\nb,4,6,1000\nc,2,5,10\nd,5,5,7\n"


def test_rmm_is_plain_cudamalloc_by_default(load):
    result = allocsim.replay(trace := load(LOG))
    timeline = result.worst.timeline
    assert (result.model.name, trace.streams) == ("none", ("0", "0x55aa"))
    assert timeline.requested.tolist() == [3000000, 3000600, 600, 700]
    assert timeline.committed.tolist() == [4 * MiB, 6 * MiB, 2 * MiB, 2 * MiB]
    assert timeline.event.tolist() == [0, 2, 3, 4]
    assert allocsim.replay(trace, capacity="1GiB").worst.ledger == result.worst.ledger
    assert allocsim.replay(trace, allocator="async").worst.peak.reserved == 32 * MiB


def test_a_failure_in_the_log_is_reproduced_and_can_be_tried_with_more_room(load):
    trace = load(LOG + "7,00:00:01.000000,allocate failure,(nil),90000000,0x0\n")
    assert allocsim.replay(trace).worst.oom.requested == 90000000
    assert allocsim.replay(trace, capacity="1GiB").fits


def test_a_block_from_before_the_log_began_is_counted_from_the_start(load):
    device = allocsim.replay(load(LOG + "7,0,free,0x1000,4096,0\n")).worst
    assert device.timeline.requested[[0, 1, -1]].tolist() == [4096, 3004096, 700]


def test_a_log_that_stops_in_mid_row_loses_that_row_only(load):
    device = allocsim.replay(load(LOG + "7,00:00:01.000000,allocate,0x7f0000800000,90")).worst
    assert device.timeline.requested[-1] == 700
    assert figures(device.notes, "reader.cut_off") == {"line": 7}


def test_a_buffer_ends_just_before_its_upper_time(load):
    device = allocsim.replay(load(TABLE), allocator="none").worst
    assert [(cost.op[0], cost.id) for cost in device.costs()] == [
        tuple(call) for call in ["aa", "ac", "fa", "ab", "fc", "ad", "fd", "fb"]
    ]
    assert device.trace.peak_requested == 1010


def test_what_a_spreadsheet_adds_is_not_misread(load):
    assert load(TABLE + "Total,11,20,1117\n").devices[0].peak_requested == 1010
    assert load(TABLE + "sum,1,3,1117\n").devices[0].peak_requested == 1227
    assert load(LOG.replace("\n7,", "\n#DIV/0!,", 1)).devices[0].start.reserved == 0


@pytest.mark.parametrize("content", [LOG, TABLE])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: "My run\n\n" + text.upper().replace(",", "\t") + "\n\n",
    ],
)
def test_other_ways_of_saving(load, content, resave):
    assert (
        allocsim.replay(load(resave(content))).to_dict() == allocsim.replay(load(content)).to_dict()
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LOG + "7,0,resize,0x10,5,0\n", "line 7: the action 'resize'"),
        (LOG + "7,0,free,7.1E+11,5,0\n", "is not hexadecimal"),
        (LOG + "7,0,allocate,0x7f0000400000,5,0\n", "in use since line 4"),
        (LOG + "7,0,free,0x10,5,0\n" * 2, "double free: 0x10 was freed on line 7"),
        (LOG + "7,0,free\n7,0,free,0x10,5,0\n", "line 7, is cut short"),
        ("Thread,Time,Action,Pointer\n", "no column named 'size'"),
        (TABLE + "e,3,2,1\n", "line 6: 'e' ends at 2, before it begins at 3"),
        (TABLE + "e,1.5,2,1\n", "'1.5' is not a time"),
        (TABLE + "e,1,,1\n", "its 'upper' is blank"),
        ("id,lower,size\n", "no column named 'upper'"),
    ],
)
def test_refusals(refusal, content, cause):
    assert cause in refusal(content)
