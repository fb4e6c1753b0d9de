"""Lightning: validates and saves at the end of a shortened epoch, and saves without a buffer."""

from __future__ import annotations

import math
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from ..journal import note_change
from ..skipping.loaders import shortened_training
from ..skipping.pace import Trainer, pace


def follow_fit(module: Any) -> None:
    run = module._FitLoop.run

    @wraps(run)
    def run_and_tell(loop: Any) -> None:
        try:
            run(loop)
        finally:
            pace().enter(None)

    module._FitLoop.run = run_and_tell


def validate_early(module: Any) -> None:
    epoch_loop = module._TrainingEpochLoop
    should_validate, advance = epoch_loop._should_check_val_fx, epoch_loop.advance

    @wraps(advance)
    def advance_and_tell(loop: Any, *args: Any) -> None:
        trainer = loop.trainer
        if not hasattr(loop, "_allocsim_has_validated"):
            loop._allocsim_has_validated = False
            planned = trainer.estimated_stepping_batches - trainer.global_step

            def finish() -> None:
                trainer.should_stop = True

            pace().enter(Trainer(int(planned) if 0 < planned < math.inf else None, finish))
        advance(loop, *args)

    @wraps(should_validate)
    def should_validate_now(loop: Any, *args: Any) -> bool:
        epoch, is_due = shortened_training(), should_validate(loop, *args)
        if epoch and not epoch.rest and not is_due and loop.trainer.enable_validation:
            is_due = loop._should_check_val_epoch() or not loop._allocsim_has_validated
            if is_due and not loop._allocsim_has_validated:
                note_change("change.lightning", evaluates=True, saves=False, step=loop.global_step)
        loop._allocsim_has_validated |= is_due
        return bool(is_due)

    epoch_loop._should_check_val_fx, epoch_loop.advance = should_validate_now, advance_and_tell


def save_early(module: Any) -> None:
    after_epoch = module.ModelCheckpoint.on_train_epoch_end

    @wraps(after_epoch)
    def on_train_epoch_end(self: Any, trainer: Any, model: Any) -> None:
        after_epoch(self, trainer, model)
        has_skipped = pace().skipped_steps or pace().has_left_loop
        if has_skipped and not self._last_global_step_saved:
            candidates = self._monitor_candidates(trainer)
            if self.monitor is None or self.monitor in candidates:
                self._save_topk_checkpoint(trainer, candidates)
                self._save_last_checkpoint(trainer, candidates)
                note_change(
                    "change.lightning", evaluates=False, saves=True, step=trainer.global_step
                )

    module.ModelCheckpoint.on_train_epoch_end = on_train_epoch_end


def save_holes(module: Any) -> None:
    """Lightning writes a checkpoint into memory first, which would fill its holes."""
    save = module._atomic_save

    @wraps(save)
    def save_directly(checkpoint: Any, filepath: Any) -> None:
        if "://" in str(filepath):
            save(checkpoint, filepath)
        else:
            Path(filepath).unlink(missing_ok=True)
            torch.save(checkpoint, filepath)

    module._atomic_save = save_directly
