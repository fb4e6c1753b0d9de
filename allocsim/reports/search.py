"""What a search found: the largest value, the card, or the changes that fit."""

import shlex
from collections.abc import Iterator, Sequence

from allocsim._util.sizes import format_size
from allocsim._util.text import count_of, printable
from allocsim.launch.fix.found import Fix, Made, Tried
from allocsim.launch.search.cards import Card, CardChoice
from allocsim.launch.search.changes import Alternative
from allocsim.launch.search.largest import Largest
from allocsim.reports.terminal import bullets, paragraph, prose, table

_CARDS_BELOW, _CARDS_ABOVE = 2, 4
_ABOUT_CARDS = (
    "Headroom counts the allocator's cache as free. A replay has another card's kernels and "
    "workspaces, so it can't settle a close call or an older card; --gpu CARD can. A smaller card "
    "may fit with other settings, which --fix tries."
)
INTERRUPTED = "The search was interrupted, so this is the best answer so far."
ADVICE = "These might help too, but allocsim could not make them in this script:"


def about_largest(largest: Largest, noun: str) -> str:
    value, above = largest.value, largest.fails_at
    if value is None:
        return f"No {noun} that was tried fits. This is the answer for {above or 1:,}."
    if largest.is_models_limit:
        return f"The largest {noun} is {value:,}, the most that the model takes."
    if above is None:
        return f"With {noun} {value:,} it fits, and no larger value was tried."
    fails = "does not fit" if largest.is_for_memory else "fails, but not for lack of memory"
    if above > value + 1:
        return f"With {noun} {value:,} it fits, and with {above:,} it {fails}."
    return f"The largest {noun} is {value:,}, and {above:,} {fails}."


def about_choice(choice: CardChoice) -> str:
    has_prices = any(each.price is not None for each in choice.cards)
    if choice.chosen:
        return (
            f"The {'cheapest' if has_prices else 'smallest'} card that fits is the {choice.chosen}."
        )
    return "It fits none of the cards that were tried."


def card_rows(choice: CardChoice) -> list[tuple[str, ...]]:
    """The cards near the chosen one, and any that was run, under a row of headings."""
    cards = choice.cards
    at = next((i for i, each in enumerate(cards) if each.card == choice.chosen), len(cards))
    near = [
        c for i, c in enumerate(cards) if at - _CARDS_BELOW <= i <= at + _CARDS_ABOVE or c.was_run
    ]
    rows: list[tuple[str, ...]] = [
        ("card", "price", "headroom", ""),
        *((printable(c.card), _price(c), _headroom(c), _standing(c)) for c in near),
    ]
    return rows if near and near[0].price is not None else [(r[0], *r[2:]) for r in rows]


def _price(card: Card) -> str:
    digits = 2 if card.price == round(card.price or 0, 2) else 4
    return f"{card.price or 0:,.{digits}f}"


def _headroom(card: Card) -> str:
    if card.headroom is None:
        return ""
    return "-" * (card.headroom < 0) + format_size(abs(card.headroom))


def _standing(card: Card) -> str:
    if card.is_too_old:
        return "too old for this job"
    if card.fits is None:
        return "failed, and not for memory" if card.was_run else "only a run can tell"
    return ("fits" if card.fits else "does not fit") + (
        ", by a run" if card.was_run else ", by replay"
    )


def card_table(choice: CardChoice | None) -> Iterator[str]:
    if choice and choice.cards:
        rows = card_rows(choice)
        yield from ("", *table(rows, "<" + ">" * (len(rows[0]) - 2) + "<"))
        yield from paragraph(_ABOUT_CARDS)


def outcome(alternative: Alternative) -> str:
    if alternative.reserved is not None:
        fits = "only just fits" if alternative.is_tight else "fits"
        return f"{fits}, with {format_size(alternative.reserved)} reserved"
    if alternative.tensors is None:
        return "still does not fit"
    return f"still does not fit, with {format_size(alternative.tensors)} of tensors"


def tried(title: str, alternatives: Sequence[Alternative]) -> Iterator[str]:
    return bullets(title, (f"{each.options}: {outcome(each)}" for each in alternatives))


def about_fix(fix: Fix) -> str:
    if fix.chosen is None:
        return "None of the changes that were tried lets it fit this card."
    changes = fix.chosen.changes
    these = f"These {len(changes)} changes make" if changes[1:] else "This change makes"
    alters = any(each.alters_numbers for each in changes)
    numbers = "although the numbers change" if alters else "with the same results"
    retries = fix.result.worst.retries if fix.result else 0
    slow = f" It has {count_of(retries, 'retry')}, each of which costs some time." * bool(retries)
    return f"{these} it fit, {numbers}. {prose(fix.summary)}{slow}"


def about_change(change: Made) -> str:
    label, places = str(change.label), ", ".join(change.places)
    where = f", at {places}" if places else ""
    alters = " (alters the numbers)" * change.alters_numbers
    label = label if label.startswith("no_") else label[0].upper() + label[1:]
    return f"{label}{where}{alters}. {change.cost}"


def to_write(chosen: Tried) -> Iterator[str]:
    if chosen.conf:
        yield f"export PYTORCH_CUDA_ALLOC_CONF={printable(shlex.quote(chosen.conf))}"
    if chosen.command:
        yield printable(shlex.join(chosen.command))
    yield from [""] * bool(chosen.patch and (chosen.conf or chosen.command))
    yield from ("\t".join(map(printable, line.split("\t"))) for line in chosen.patch)


def fix_report(fix: Fix) -> Iterator[str]:
    yield from ("", *paragraph(about_fix(fix)))
    if chosen := fix.chosen:
        yield ""
        for change in chosen.changes:
            yield from paragraph(about_change(change), "- ")
        yield from ("", *to_write(chosen))
    others = [each.alternative for each in fix.tried if each is not chosen]
    yield from tried("Also tried:" if chosen else "Tried:", others)
    yield from bullets(ADVICE, map(about_change, fix.advice))
