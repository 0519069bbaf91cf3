"""The callback that a loader adds to the trainer. It has no state, so checkpoints lack it."""

from typing import Any

from ocl_data.datasets.base import Callback
from ocl_data.datasets.trainers.lightning import fit_loop
from ocl_data.datasets.trainers.torch_loader import TorchLoader
from ocl_data.errors import ConfigError


class OclDataChecks(Callback):
    """After each batch: device steps must have run, and `self.log` must count samples exactly.

    For a mean over ranks, Lightning divides the ranks' mean sum by their mean sample count, and
    rounds that count down if it is an integer. So the counts are made floats here.
    """

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        for loader in _our_loaders(trainer):
            loader._check_device_steps()
        for mean in _rounded_means(trainer):
            mean.cumulated_batch_size = mean.cumulated_batch_size.float()

    def on_predict_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for loader in _our_loaders(trainer, dataloader_idx):
            loader._check_device_steps()

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for loader in _our_loaders(trainer, dataloader_idx):
            loader._check_device_steps()
        for mean in _rounded_means(trainer):
            # The model's own hook logs after this one. A rank with a single batch would keep an
            # integer for it, and all ranks must send the same type.
            if batch_idx == 0 or not _is_from_batch_end(mean):
                mean.cumulated_batch_size = mean.cumulated_batch_size.float()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        late = [mean.meta for mean in _rounded_means(trainer) if _is_from_batch_end(mean)]
        if late and any(map(_may_be_uneven, _our_loaders(trainer))):
            raise ConfigError(
                f"The ranks may hold uneven numbers of samples, and Lightning would round them for "
                f"the mean of {late[0].name!r}, which is logged in `{late[0].fx}`. Log it in the "
                "step, or pass `self.log` a float: batch_size=float(batch['batch_size'])."
            )

    on_test_batch_end, on_test_epoch_end = on_validation_batch_end, on_validation_epoch_end


def _our_loaders(trainer: Any, index: int | None = None) -> list[TorchLoader]:
    """Those of the running loop. With an `index`, those that its current batch comes from."""
    loaders = fit_loop.active_loaders(trainer)
    if loaders is None:
        return []
    one_by_one = index is not None and fit_loop.is_sequential(loaders)
    chosen = [loaders.flattened[index]] if one_by_one else loaders.flattened
    return [loader for loader in chosen if isinstance(loader, TorchLoader)]


def _rounded_means(trainer: Any) -> list[Any]:
    """What has been logged as a mean over an epoch and all ranks, with an integer count."""
    return [
        logged
        for logged in (trainer._results.values() if trainer.world_size > 1 else ())
        if logged.is_tensor and logged.meta.is_mean_reduction and not logged.has_reset
        if logged.meta.on_epoch and logged.meta.sync.should
        if not logged.cumulated_batch_size.is_floating_point()
    ]


def _is_from_batch_end(logged: Any) -> bool:
    return bool(logged.meta.fx.startswith(("on_validation_batch_end", "on_test_batch_end")))


def _may_be_uneven(loader: TorchLoader) -> bool:
    size = loader._options.pipeline.size
    return size is None or size % loader._epoch.share.world != 0


def attach(trainer: Any) -> None:
    """It comes after the callbacks that may log, and before those that save checkpoints."""
    saving = trainer.checkpoint_callbacks
    others = [c for c in trainer.callbacks if not (isinstance(c, OclDataChecks) or c in saving)]
    trainer.callbacks = [*others, OclDataChecks(), *saving]  # Lightning may be iterating the old.
