"""PyTorch's caching allocator, under one release's rules and one set of settings."""

from dataclasses import dataclass, field, replace
from typing import Self

from allocsim import _core
from allocsim.errors import InputError
from allocsim.models.allocators.torch.conf import Conf, parse_conf
from allocsim.models.allocators.torch.release import Release, release_or_newest
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, Op


@dataclass(frozen=True)
class TorchModel:
    conf: Conf
    release: Release
    text: str = field(compare=False)
    """The settings as they were written."""
    name: str = "torch"
    ties: str = "Before torch 2.12 the driver's addresses break ties"

    @classmethod
    def configure(cls, conf: str | None, torch: str | None) -> "TorchModel":
        release = release_or_newest(torch)
        parsed = parse_conf(conf or "", release)
        if parsed.backend != "native":
            raise InputError(
                f"a snapshot can't come from backend:{parsed.backend}, which records none"
            )
        return cls(parsed, release, (conf or "").strip())

    def with_program_fraction(self, fraction: float) -> Self:
        """A call to ``set_per_process_memory_fraction()`` overrides the settings."""
        return replace(self, conf=replace(self.conf, memory_fraction=fraction))

    def describe(self) -> str:
        return f"torch {self.release}, {self.text or 'default settings'}"

    def to_dict(self) -> dict[str, str | None]:
        return {"conf": self.text, "torch": str(self.release)}

    def settings(self) -> _core.TorchSettings:
        settings = _core.TorchSettings()
        settings.max_split_size = self.conf.max_split_size
        settings.max_non_split_rounding_size = self.conf.max_non_split_rounding_size
        settings.large_segment_size = self.conf.large_segment_size
        settings.roundup_power2_divisions = list(self.conf.roundup_power2_divisions)
        settings.roundup_bypass_threshold = self.conf.roundup_bypass_threshold
        settings.garbage_collection_threshold = self.conf.garbage_collection_threshold
        settings.memory_fraction = self.conf.memory_fraction
        settings.expandable_segments = self.conf.expandable_segments
        settings.throw_on_cudamalloc_oom = self.conf.throw_on_cudamalloc_oom

        if self.release < (2, 12):
            settings.tie_break = _core.TieBreak.ADDRESS_ONLY
        elif self.release == (2, 12):
            settings.tie_break = _core.TieBreak.OLDEST_BLOCK
        settings.rounds_fraction = self.release >= (2, 13)
        settings.retries_in_pools = self.release >= (2, 13)
        return settings

    def build(self, driver: _core.Driver, machine: Machine) -> _core.CachingAllocator:
        return _core.CachingAllocator(driver, self.settings())

    def limit(self, machine: Machine) -> int | None:
        return machine.share_of_capacity(self.conf.memory_fraction)

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> list[str]:
        assumptions = []
        if self.conf.memory_fraction < 1 and machine.total is None:
            assumptions.append(
                "The memory fraction has no effect, as no card or capacity was given."
            )
        if self.conf.garbage_collection_threshold and self.conf.memory_fraction == 1:
            assumptions.append(
                "Garbage collection needs a memory fraction below 1, so it never ran here. "
                "Only 'allocsim record' notes a call to set_per_process_memory_fraction()."
            )
        if (
            self.conf.graph_capture_record_stream_reuse
            and device_trace.count(Op.BEGIN_CAPTURE)
            and device_trace.count(Op.FREE_LATER)
        ):
            assumptions.append(
                "graph_capture_record_stream_reuse depends on each graph's shape, which no trace "
                "holds, so blocks are reused just when they were in the recording."
            )
        return assumptions
