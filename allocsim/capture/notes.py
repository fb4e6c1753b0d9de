"""What a recording gets under the key ``allocsim``: the card, and NVML's readings of it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..nvml import Meter, Nvml, Sample
from . import FORMAT

_INTERVAL = 0.05
_MOST_SAMPLES = 10_000


class _Series:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.rows: list[tuple[float, int, int, int]] = []
        self.peak = 0
        self.last: Sample | None = None

    def take(self, seconds: float) -> None:
        sample = self.meter.read()
        if sample is None:
            return
        share, self.last = self.meter.share(sample), sample
        self.peak = max(self.peak, share)
        if not self.rows or self.rows[-1][1] != share:
            self.rows.append((round(seconds, 3), share, sample.used, sample.free))
        if len(self.rows) > _MOST_SAMPLES:
            del self.rows[1::2]


class Watcher:
    """Reads the cards in use, on a thread of its own and whenever memory is about to go back."""

    def __init__(self, nvml: Nvml, devices_in_use: Callable[[], Iterable[int]], late: bool) -> None:
        self._nvml, self._devices_in_use, self._late = nvml, devices_in_use, late
        self._series: dict[int, _Series | None] = {}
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
                self._series[device] = _Series(meter) if meter else None
            if series := self._series[device]:
                series.take(time.monotonic() - self._began)

    def about_card(self, device: int, reserved: int) -> dict[str, Any]:
        """``reserved`` is what the allocator held at the last sample."""
        series = self._series.get(device)
        if series is None or series.last is None:
            return {}
        last = series.last
        notes = {"room": last.free + reserved, "nvml": last._asdict()}
        if last.process is None and self._late:
            return notes  # The card's change would leave out what the process already held.
        return {
            **notes,
            "nvidia_smi": series.peak,
            "is_whole_cards_change": last.process is None,
            "context": max(series.meter.share(last) - reserved, 0),
            "samples": [list(row) for row in series.rows],
        }

    def notes(self, **particulars: Any) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "driver": self._nvml.driver_version,
            "virtual": self._nvml.is_virtual,
            **particulars,
        }
