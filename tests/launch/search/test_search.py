import time

import pytest

import allocsim
from allocsim import InputError
from allocsim._inject.estimate.largest import MOST_TRIED, Trial, largest
from allocsim.launch.search.cards import choose_card
from allocsim.launch.search.prices import read_prices
from allocsim.launch.search.trials import Outcome, Trials


@pytest.mark.parametrize("each", [7, 130, 900, 4000])
def test_a_straight_line_takes_five_runs(each):
    tried = []

    def attempt(value):
        tried.append(value)
        return Trial(2000 + each * value <= 24_000, 2000 + each * value, 24_000)

    known = {value: attempt(value) for value in (4, 32)}
    assert largest(attempt, known, MOST_TRIED) == 22_000 // each
    assert len(tried) <= 5


@pytest.mark.parametrize(
    "text",
    [
        "card,price\nA10G,0.60\nt4,1.2\nA10G,0.9\n",
        "\ufeffPrice;Card;Host\r\n0,60;NVIDIA A10G;x\r\n\r\n1,20 €;Tesla T4;y\r\n",
        "card\tprice\n# An hour's rent\nt4\t$1.20/h\na10g\t.6",
    ],
)
def test_prices_as_people_save_them(text, tmp_path):
    (path := tmp_path / "prices.csv").write_bytes(text.encode())
    assert [(c.name, price) for c, price in read_prices(path)] == [("A10G", 0.6), ("T4", 1.2)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("t4,-1", "no price"),
        ("t4,", "no price"),
        ("t4,nan", "no price"),
        ('t4,"1,200"', "decimals or thousands"),
        ("a100,1", "ambiguous"),
    ],
)
def test_a_bad_price_is_named_with_its_line(row, cause, tmp_path):
    (path := tmp_path / "prices.csv").write_text(f"card,price\n{row}\n")
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_prices(path)


def test_an_interrupted_search_keeps_its_outcomes_and_ends_its_runs():
    def attempt(key, cancel):
        if key == "slow":
            cancel.wait(600)
        return Outcome(key, True)

    start = time.monotonic()
    with Trials(attempt) as trials:
        trials.get("quick", ["slow"])
        raise KeyboardInterrupt
    assert (list(trials.done), trials.interruption) == (["quick"], 2)
    assert time.monotonic() - start < 500


def test_a_card_with_little_headroom_is_not_said_to_fit_without_a_run(load):
    trace = load("op,id,size\nalloc,a,21GiB")

    def attempt(card, is_limitless, cancel):
        result = allocsim.replay(trace, gpu=card)
        return Outcome(None, result.fits, result)

    offers = [(allocsim.find_gpu(name), None) for name in ("t4", "l4", "4090", "a100-40gb")]
    _, choice, _ = choose_card(offers, attempt, lambda _: None)
    assert (choice.chosen, [each.fits for each in choice.cards]) == ("L4", [0, 1, None, 1])
