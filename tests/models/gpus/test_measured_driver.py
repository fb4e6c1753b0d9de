"""The driver's model against an H100's own calls. tests/data/hardware has them."""

import csv
import gzip
from functools import cache

import pytest

import allocsim
from allocsim import _core
from allocsim.models.gpus import Machine
from allocsim.trace import Op
from tests.support.programs import MiB
from tests.support.recordings import DATA

HARDWARE = DATA / "hardware"
H100 = allocsim.find_gpu("h100")
MALLOC = ("k10", "small", "medium", "mixed", "large", "segments", "one_size", "tails")
FULL = ("fill", "fill_small", "largest", "fill_mapped")


def calls(name):
    with gzip.open(HARDWARE / f"driver/{name}.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    return [{k: v if k == "op" else int(v or 0) for k, v in row.items()} for row in rows]


@cache
def fitted():
    return allocsim.fit(HARDWARE / "readings.json.gz", gpu="k10")


def room_of(rows, gpu=H100):
    return rows[0]["free"] - gpu.figures["driver"]["unusable"].value


@pytest.mark.parametrize("name", MALLOC + FULL)
@pytest.mark.parametrize("profile", ["shipped", "fitted"])
def test_every_cost_refusal_and_offset(name, profile):
    rows, gpu = calls(name), H100 if profile == "shipped" else fitted().profile
    card, blocks = allocsim.Simulator(gpu, "none", capacity=room_of(rows)), {}
    for row in rows[1:]:
        if row["status"]:
            with pytest.raises(allocsim.OutOfMemoryError):
                card.alloc(row["size"])
        elif row["op"] == "free":
            card.free(blocks.pop(row["id"]))
        elif row["op"] != "reserve":
            block = blocks[row["id"]] = card.alloc(row["size"])
            assert (block.address - row["address"]) % (2 * MiB) == 0, row
        assert card.committed == rows[0]["free"] - row["free"], row


def test_fit_finds_the_rules_from_another_generations():
    result = fitted()
    assert (result.fitted.is_exact, result.holdout.is_exact) == (True, True)
    assert [accuracy.is_exact for accuracy in result.pools.values()] == [True, True]
    assert result.profile.context.expected == pytest.approx(758 * MiB, abs=5 * MiB)
    assert result.profile.figures["driver"]["unlisted"].value == 9_240_576


def test_other_modern_cards_have_the_h100s_rules():
    assert Machine(allocsim.find_gpu("t4")).driver_values == Machine(H100).driver_values


@pytest.mark.parametrize("name", ["segments", "large", "mixed", "medium"])
def test_every_address_beyond_the_contexts_own_ranges(name):
    """The first blocks fill holes that the context left, so those are kept out of the model."""
    card, blocks, shifts = allocsim.Simulator(H100, "none"), {}, []
    rows = calls(name)[1:]
    top = next(r["base"] + 32 * MiB * -(-r["mapped"] // (32 * MiB)) for r in rows if is_aligned(r))
    users, mappings = {}, {}
    for row in rows:
        if row["op"] == "malloc" and row["base"] < top:
            base = mappings[row["id"]] = row["base"]
            users[base] = users.get(base, 0) + 1
            if users[base] == 1:
                blocks[base] = card.alloc(row["mapped"])
                shifts.append(blocks[base].address - base)
        elif row["op"] == "free" and (base := mappings.get(row["id"])):
            users[base] -= 1
            if not users[base]:
                card.free(blocks[base])
    assert (len(set(shifts)), len(shifts) > 500) == (1, True)


def is_aligned(row):
    return row["op"] == "malloc" and row["base"] % (32 * MiB) == 0


def played_on_the_pool(rows, capacity=_core.UNLIMITED):
    settings = _core.StreamOrderedSettings(
        alignment=512,
        step=32 * MiB,
        release_threshold=min(rows[1]["size"], _core.UNLIMITED),
        live_limit=_core.UNLIMITED,
        written_per_call=_core.UNLIMITED,
    )
    pool = _core.StreamOrderedPool(Machine(H100, capacity).new_driver(), settings)
    ops = {"malloc_async": Op.ALLOC, "free": Op.FREE, "sync": Op.SYNC}
    for row in rows[2:]:
        op = ops.get(row["op"], Op.EMPTY_CACHE)
        yield row, pool.perform(op, row["id"], row["size"], row["stream"]), pool.usage().reserved


@pytest.mark.parametrize("name", ["steps", "small", "large", "mixed", "releasing", "streams"])
def test_the_pool_reserves_what_the_card_did_after_every_call(name):
    played = list(played_on_the_pool(calls(f"pool_{name}")))
    assert [reserved for *_, reserved in played] == [row["pool_reserved"] for row, *_ in played]
    # In the others, the card breaks a tie otherwise once in some hundred calls.
    if name in ("steps", "large", "releasing"):
        assert (
            len({at - row["address"] for row, at, _ in played if row["op"] == "malloc_async"}) == 1
        )


def test_a_full_pool_refuses_remaps_and_gives_up_what_the_card_did():
    rows = calls("pool_full")
    played = list(played_on_the_pool(rows, room_of(rows[1:])))
    for row, address, _ in played[:-1]:
        assert (address is None) == bool(row["status"]), row
    assert max(reserved for *_, reserved in played) == max(row["pool_reserved"] for row in rows)
    assert played[-1][2] == rows[-1]["pool_reserved"], "cudaMalloc took all of its idle pages"


@pytest.mark.parametrize("job", ["resnet50", "greedy", "changing_lengths"])
def test_pytorchs_backend_from_a_snapshot_of_the_usual_one(job):
    with (HARDWARE / "jobs.tsv").open() as file:
        real = next(r for r in csv.DictReader(file, delimiter="\t") if r["job"] == f"{job}+async")
    trace = HARDWARE / f"jobs/{job}.pickle.gz"
    result = allocsim.replay(trace, gpu=H100, conf="backend:cudaMallocAsync")
    assert result.worst.peak.reserved == pytest.approx(int(real["reserved"]), rel=0.03)
    assert result.gpu.context.expected == pytest.approx(int(real["context"]), abs=10 * MiB)
