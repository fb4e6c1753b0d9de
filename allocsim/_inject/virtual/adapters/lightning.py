"""Lightning: validates and saves at the end of a shortened epoch, and saves without a buffer."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from ..journal import note_change, record
from ..length.loaders import shortened_training
from ..length.stop_policy import Trainer, stop_policy
from ..patching import optional, patch, require

_TOO_LONG = "a job that is too long ends without its validation and its save"


@optional(_TOO_LONG)
def follow_fit(module: Any) -> None:
    @patch(module._FitLoop, "run")
    def run(original: Any, loop: Any) -> None:
        try:
            original(loop)
        finally:
            stop_policy().leave(has_stopped_itself=loop.trainer.should_stop)


@optional(_TOO_LONG)
def validate_early(module: Any) -> None:
    require(module._TrainingEpochLoop, "_should_check_val_epoch")

    @patch(module._TrainingEpochLoop, "advance")
    def advance(original: Any, loop: Any, *args: Any) -> None:
        trainer = loop.trainer
        if not hasattr(loop, "_allocsim_has_validated"):
            loop._allocsim_has_validated = False
            planned = trainer.estimated_stepping_batches - trainer.global_step

            def finish() -> None:
                trainer.should_stop = True

            stop_policy().enter(Trainer(int(planned) if 0 < planned < math.inf else None, finish))
        original(loop, *args)

    @patch(module._TrainingEpochLoop, "_should_check_val_fx")
    def should_validate(original: Any, loop: Any, *args: Any) -> bool:
        epoch, is_due = shortened_training(), original(loop, *args)
        trainer, is_first = loop.trainer, not loop._allocsim_has_validated
        # The real job takes far longer, so a validation that waits for the clock would come.
        is_timed = is_first and getattr(trainer, "_val_check_time_interval", None) is not None
        if (is_timed or (epoch and not epoch.rest)) and not is_due and trainer.enable_validation:
            is_due = loop._should_check_val_epoch() or is_first
            if is_first:
                note_change("change.lightning", evaluates=True, saves=False, step=loop.global_step)
        loop._allocsim_has_validated |= is_due
        return bool(is_due)


@optional(_TOO_LONG)
def save_early(module: Any) -> None:
    saver = module.ModelCheckpoint
    require(saver, "_monitor_candidates", "_save_topk_checkpoint", "_save_last_checkpoint")

    @patch(saver, "on_train_epoch_end", "trainer")
    def on_train_epoch_end(original: Any, self: Any, trainer: Any, model: Any) -> None:
        original(self, trainer, model)
        if record.is_shortened and not self._last_global_step_saved:
            candidates = self._monitor_candidates(trainer)
            if self.monitor is None or self.monitor in candidates:
                self._save_topk_checkpoint(trainer, candidates)
                self._save_last_checkpoint(trainer, candidates)
                note_change(
                    "change.lightning", evaluates=False, saves=True, step=trainer.global_step
                )


@optional("its checkpoints take their full size on the host")
def save_holes(module: Any) -> None:
    """Lightning writes a checkpoint into memory first, which would fill its holes."""

    @patch(module, "_atomic_save", "checkpoint", "filepath")
    def save_directly(original: Any, checkpoint: Any, filepath: Any) -> None:
        if "://" in str(filepath):
            original(checkpoint, filepath)
        else:
            Path(filepath).unlink(missing_ok=True)
            torch.save(checkpoint, filepath)
