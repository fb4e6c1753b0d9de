"""The largest batch or length that fits."""

from collections.abc import Callable

from allocsim.launch.estimate.job_run import JobRun

_MOST_GROWTH = 64


def largest(
    attempt: Callable[[int], JobRun], first: JobRun, value: int, most: int
) -> tuple[JobRun, int]:
    """Searches for a value that fits while the next does not, and gives it with its trial.

    The value is ``most`` if that fits, and 1 if nothing does.
    """
    job_runs = {value: first}
    while True:
        fitting = sorted(each for each, job_run in job_runs.items() if job_run.fits)
        low = fitting[-1] if fitting else 0
        high = min((each for each in job_runs if each > low), default=most + 1)
        if high == low + 1:
            return job_runs[low or 1], low or 1
        if not fitting:
            value = 1
        elif high > most:
            value = min(_beyond(job_runs, fitting), most)
        else:
            value = (low + high) // 2
            if high == max(job_runs) and _is_a_wide_guess(job_runs, low, high):
                value = max(high - max(high // 8, 1), value)
        job_runs[value] = attempt(value)


def _is_a_wide_guess(job_runs: dict[int, JobRun], low: int, high: int) -> bool:
    """Whether a first failure lies on the line through the passes, so that the limit is likely just
    below it.
    """
    return high > 2 * low and sum(not job_run.fits for job_run in job_runs.values()) == 1


def _beyond(job_runs: dict[int, JobRun], fitting: list[int]) -> int:
    """The value at which the tensors would fill the card, extrapolated from the last two passes."""
    last = fitting[-1]
    device = job_runs[last].result.worst
    capacity, held = device.capacity or 0, device.peak.allocated
    guess = last * capacity // max(held, 1)
    if len(fitting) > 1:
        rise = held - job_runs[fitting[-2]].result.worst.peak.allocated
        guess = last + (capacity - held) * (last - fitting[-2]) // max(rise, 1)
    return min(max(guess + 1, last + 1, 2 * last * (len(fitting) == 1)), last * _MOST_GROWTH)
