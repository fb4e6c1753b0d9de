"""The largest batch or length that fits."""

from collections.abc import Callable

from allocsim.estimating.trial import Trial

_MOST_GROWTH = 64


def largest(
    attempt: Callable[[int], Trial], first: Trial, value: int, most: int
) -> tuple[Trial, int]:
    """A value that fits while the next does not, with its trial. Else ``most``, or 1 if none fits.

    ``first`` is the trial at ``value``.
    """
    trials = {value: first}
    while True:
        fitting = sorted(each for each, trial in trials.items() if trial.fits)
        low = fitting[-1] if fitting else 0
        high = min((each for each in trials if each > low), default=most + 1)
        if high == low + 1:
            return trials[low or 1], low or 1
        if not fitting:
            value = 1
        elif high > most:
            value = min(_beyond(trials, fitting), most)
        else:
            value = (low + high) // 2
            if high == max(trials) and _is_a_wide_guess(trials, low, high):
                value = max(high - max(high // 8, 1), value)
        trials[value] = attempt(value)


def _is_a_wide_guess(trials: dict[int, Trial], low: int, high: int) -> bool:
    """A first failure lies on the line through the passes, so the edge is likely just under it."""
    return high > 2 * low and sum(not trial.fits for trial in trials.values()) == 1


def _beyond(trials: dict[int, Trial], fitting: list[int]) -> int:
    """Where the tensors would fill the card, on the line through the last two passes."""
    last = fitting[-1]
    device = trials[last].result.worst
    room, held = device.capacity or 0, device.peak.allocated
    guess = last * room // max(held, 1)
    if len(fitting) > 1:
        rise = held - trials[fitting[-2]].result.worst.peak.allocated
        guess = last + (room - held) * (last - fitting[-2]) // max(rise, 1)
    return min(max(guess + 1, last + 1, 2 * last * (len(fitting) == 1)), last * _MOST_GROWTH)
