"""Reads NVML during a recording, and gives the metadata that is saved under ``allocsim``."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..nvml import Meter, Nvml, NvmlSample
from . import FORMAT

_INTERVAL = 0.05
_MOST_SAMPLES = 10_000


class _NvmlSeries:
    def __init__(self, meter: Meter, reserved: Callable[[], int]) -> None:
        self.meter, self._reserved = meter, reserved
        self.rows: list[tuple[float, int, int, int]] = []
        self.peak = 0
        self.at_peak: tuple[NvmlSample, int] | None = None
        """The highest reading for which it is known what the allocator held, with that figure."""

    def take(self, seconds: float) -> None:
        reserved, sample = self._reserved(), self.meter.read()
        if sample is None:
            return
        share = self.meter.share(sample)
        self.peak = max(self.peak, share)
        is_highest = self.at_peak is None or share >= self.meter.share(self.at_peak[0])
        if is_highest and reserved == self._reserved():
            self.at_peak = sample, reserved
        if not self.rows or self.rows[-1][1] != share:
            self.rows.append((round(seconds, 3), share, sample.used, sample.free))
        if len(self.rows) > _MOST_SAMPLES:
            del self.rows[1::2]


class NvmlWatcher:
    """Reads the cards in use, on a thread of its own and whenever memory is about to go back."""

    def __init__(
        self,
        nvml: Nvml,
        devices_in_use: Callable[[], Iterable[int]],
        reserved: Callable[[int], int],
        late: bool,
    ) -> None:
        """``reserved`` gives what the allocator holds on a device."""
        self._nvml, self._devices_in_use, self._late = nvml, devices_in_use, late
        self._reserved = reserved
        self._series: dict[int, _NvmlSeries | None] = {}
        self._began = time.monotonic()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="allocsim", daemon=True).start()

    def _watch(self) -> None:
        while not self._stopped.wait(_INTERVAL):
            self.sample()

    def stop(self) -> None:
        self._stopped.set()

    def sample(self) -> None:
        for device in self._devices_in_use():
            if device not in self._series:
                meter = self._nvml.meter(device)
                self._series[device] = (
                    _NvmlSeries(meter, partial(self._reserved, device)) if meter else None
                )
            if series := self._series[device]:
                series.take(time.monotonic() - self._began)

    def about_card(self, device: int) -> dict[str, Any]:
        """The card's metadata.

        Its context and capacity are those at the peak, as NCCL has often freed its memory by the
        end.
        """
        series = self._series.get(device)
        if series is None or series.at_peak is None:
            return {}
        sample, reserved = series.at_peak
        notes = {"room": sample.free + reserved, "nvml": sample._asdict()}
        if sample.process is None and self._late:
            return notes  # The card's change would leave out what the process already held.
        return {
            **notes,
            "nvidia_smi": series.peak,
            "is_whole_cards_change": sample.process is None,
            "context": max(series.meter.share(sample) - reserved, 0),
            "samples": [list(row) for row in series.rows],
        }

    def notes(self, **particulars: Any) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "driver": self._nvml.driver_version,
            "virtual": self._nvml.is_virtual,
            **particulars,
        }
