"""CuPy's memory pool."""

import re
from dataclasses import dataclass

from allocsim import _core
from allocsim._util.sizes import parse_size
from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace

_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"
_SETTING = re.compile(
    rf"{_VARIABLE}\s*=\s*(?:(?P<percent>[0-9]{{1,3}}(\.[0-9]+)?)%|(?P<size>[^%]+))"
)


@dataclass(frozen=True)
class CupyModel:
    text: str = ""
    limit_size: int = 0
    limit_fraction: float = 0.0
    """As in CuPy, 0 means no limit."""
    name: str = "cupy"
    ties: str = "CuPy chooses arbitrarily among equal free chunks"

    @classmethod
    def configure(cls, conf: str | None, torch: str | None) -> "CupyModel":
        text = (conf or "").strip()
        setting = _SETTING.fullmatch(text)
        if torch or (text and setting is None):
            raise InputError(
                f"CuPy's pool has one setting, such as {_VARIABLE}=50%, and {quote(torch or text)} "
                "is not that; for PyTorch's settings and releases add --allocator torch"
            )
        if setting is None:
            return cls()
        if setting["size"] and not re.fullmatch(r"[0-9]+(_[0-9]+)*", setting["size"]):
            raise InputError(
                f"CuPy takes {_VARIABLE} only as a percentage or as a count of bytes with no "
                f"unit; write {_VARIABLE}={parse_size(setting['size'])}"
            )
        if float(setting["percent"] or 0) > 100:
            raise InputError(f"{_VARIABLE} can't be above 100%")
        return cls(text, parse_size(setting["size"] or 0), float(setting["percent"] or 0) / 100)

    def describe(self) -> str:
        return "CuPy's pool" + (f", {self.text}" if self.text else "")

    def to_dict(self) -> dict[str, str | None]:
        return {"conf": self.text, "torch": None}

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        return _core.CupyPool(driver, self._own_limit(machine) or _core.UNLIMITED)

    def limit(self, machine: Machine) -> int | None:
        return min(filter(None, (machine.capacity, self._own_limit(machine))), default=None)

    def _own_limit(self, machine: Machine) -> int:
        return self.limit_size or int(self.limit_fraction * (machine.total or 0))

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> list[str]:
        assumptions = ["The model of CuPy's pool has not been checked against a GPU."]
        if self.limit_fraction and machine.total is None:
            assumptions.append("The limit has no effect, as no card or capacity was given.")
        if len(device_trace.pools) > 1:
            assumptions.append("Private pools' blocks are put in the one pool.")
        return assumptions + machine.assumptions_about(device_trace.sizes)
