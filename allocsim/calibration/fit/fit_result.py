"""What a fit finds."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocsim._util.display import Displayed
from allocsim._util.files import PROFILE, write_atomically
from allocsim.errors import InputError
from allocsim.models.gpus import Gpu
from allocsim.models.gpus.profile import format_profile


@dataclass(frozen=True)
class Accuracy:
    readings: int
    matched: int
    changes: int
    """The readings in which memory changed. Most calls cost nothing, which is easy to predict."""
    changes_matched: int

    @classmethod
    def of(cls, is_right: NDArray[np.bool_], is_change: NDArray[np.bool_]) -> "Accuracy":
        counts = (is_right, is_change, is_right & is_change)
        return cls(len(is_right), *(int(flags.sum()) for flags in counts))

    @property
    def is_exact(self) -> bool:
        return self.matched == self.readings


@dataclass(frozen=True)
class Fit(Displayed):
    profile: Gpu
    fitted: Accuracy
    """On the readings that the profile was fitted to."""
    holdout: Accuracy | None
    """On readings that had been kept from the fit, where there were enough."""
    was_refitted: bool
    """The held-out readings showed misses, so the profile was then fitted to them as well."""
    undetermined: Mapping[str, tuple[Any, ...]]
    """The parameters that the readings leave open, each with values found to fit them as well."""
    pools: Mapping[str, Accuracy]
    """How well the models of pools predict their reserved bytes, by ``--allocator`` name."""
    flagged: int
    """Readings that were left out, as another process disturbed them."""
    is_virtual: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path).endswith(".gz"):
            raise InputError(f"{os.fspath(path)}: a profile is plain TOML; leave out the .gz")
        write_atomically(path, format_profile(self.profile).encode(), PROFILE)

    def to_dict(self) -> dict[str, Any]:
        """What ``allocsim fit --json`` prints."""
        return {
            "profile": self.profile.to_dict(),
            "fitted": asdict(self.fitted),
            "holdout": self.holdout and asdict(self.holdout),
            "refitted": self.was_refitted,
            "undetermined": list(self.undetermined),
            "pools": {name: asdict(accuracy) for name, accuracy in self.pools.items()},
            "flagged": self.flagged,
            "virtual": self.is_virtual,
        }
