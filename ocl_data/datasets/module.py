"""`WebdatasetDataModule`: wires splits, chains and loaders into Lightning."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from multiprocessing import get_all_start_methods
from typing import Any, Literal

import torch

from ocl_data.datasets import encoding, normalizing
from ocl_data.datasets.base import DataModule
from ocl_data.datasets.dataset import all_samples
from ocl_data.datasets.device import BatchPlace, device_steps
from ocl_data.datasets.split_paths import splits_at
from ocl_data.datasets.splits import SPLITS, SplitOpener
from ocl_data.datasets.trainers import callers
from ocl_data.datasets.trainers.lightning import callback, fit_loop, transfer
from ocl_data.datasets.trainers.lightning.fit_progress import TrainerProgress
from ocl_data.datasets.trainers.loader import make_loader
from ocl_data.errors import ConfigError, require_choice, require_count, require_positive
from ocl_data.loading import ranks, spec
from ocl_data.loading.chain import Step, Steps, named_steps
from ocl_data.loading.collate import collate_with_autopadding, collate_with_batch_size, map_leaves
from ocl_data.loading.loader import Loader, LoaderOptions
from ocl_data.loading.sources.base import ReadOptions
from ocl_data.loading.workers.pool import WorkerOptions
from ocl_data.preprocessing.encoders import Encoder
from ocl_data.shards.limits import Limits
from ocl_data.steps.pipe import Pipe
from ocl_data.storage import Store
from ocl_data.types import Kind, Url, names

__all__ = ["SPLITS", "WebdatasetDataModule"]


class WebdatasetDataModule(SplitOpener, DataModule):
    """Streams shards into Lightning, or into a plain loop. Positional arguments are OCLF's.

    Args:
        train_shards: A split's folder, a tar, a brace pattern, a glob or a list of those; a
            `Mix`; or a sequence of samples. A split is opened only when its stage needs it.
        val_shards: Likewise, or a mapping of names to several sets, each with a loader of its
            own. A set is shards, or a dict of `shards` and any of `transforms`, `fields`,
            `batch_size` and `fingerprint`. With `overrides` in place of `shards`, as in
            `["dataset=coco", "recipe=spot_coco"]`, it has that config's shards and steps.
        test_shards: As `val_shards`.
        batch_size: Per rank.
        eval_batch_size: By default `batch_size`.
        train_transforms: Name to step. Sample steps run in the string order of their names, and
            then batch steps do.
        eval_transforms: Likewise, for validation and test.
        num_workers: Loader processes per rank.
        train_size: Samples after all sample steps. Gives a streamed training split its length.
        val_size: Only compared with the real count.
        test_size: Only compared with the real count.
        shuffle_train: False turns off every shuffle, those inside steps too.
        shuffle_buffer_size: For shards without an index. By default 4 times `batch_size`.
        use_autopadding: Pad arrays of unequal shapes with zeros.
        path: A folder with the splits `train`, `val` and `test`, or some of them, for those whose
            shards are not given. If it is one split itself, that is the training split.
        kinds: Field to kind, such as "image" or "ids:void=255", where a split declares none.
        seed: By default that of `seed_everything`, else 0. Rank 0's, or a checkpoint's, wins.
        fields: Fields to read beside those that steps declare. If there are neither, all are.
        shuffle: "global", or "window" to read only a few shards at a time.
        shuffle_window: The shards in that window.
        val_transforms: Steps for validation alone, which join `eval_transforms` by name.
        test_transforms: Likewise.
        device_transforms: Batch steps that run after the transfer, in every split.
        storage_options: Passed to fsspec.
        cache_dir: Keep whole copies of remote shards here. Defaults to `$OCL_DATA_CACHE`.
        cache_size: Such as "200GB". Defaults to `$OCL_DATA_CACHE_SIZE`, else 50 GB.
        on_error: "raise", or "skip" to log and count damaged samples and go on.
        max_error_share: The share of skipped samples above which loading gives up.
        allow_pickle: Load pickled members, which can run any code.
        limits: Other bounds for `member_bytes`, `image_pixels` and `json_depth`.
        train_fingerprint: Read this very version of the split, or refuse.
        val_fingerprint: Likewise.
        test_fingerprint: Likewise.
        allow_data_change: Begin the epoch again if a checkpoint's position in it cannot be kept.
        train_spec: Field to `{dtype, shape}`, checked on the first batch. None marks a free axis.
        eval_spec: Likewise.
        prefetch_factor: Batches that each worker makes ahead.
        persistent_workers: Keep workers between epochs.
        multiprocessing_context: "fork", "spawn" or "forkserver". By default "fork" on Linux.
        pin_memory: By default, on if the model runs on a CUDA device. Without a trainer, on in each
            pass that begins after your program has started CUDA.
        rank: This process's place among `world_size`. By default the trainer's or torch's.
        world_size: The processes that divide the data.
        image_size: For recipes and models to refer to. The loader does not use it.
        mask_size: Likewise.
        timeout: Seconds without a batch after which a loader with workers fails. By default it
            only reports the worker, the sample and the step.
        encoder: Batches gain its `features` of their pictures, which `precompute` has stored.
        use_precomputed: False ignores the columns that `precompute` stored. True also reads remote
            ones that are larger than what they replace, and do not fit the cache.
        normalize_on_device: uint8 leaves the workers, and is normalised before `device_transforms`.

    Attributes:
        collate_fn: Makes a batch of a list of samples. Set it before asking for a loader.
    """

    def __init__(
        self,
        train_shards: Any = None,
        val_shards: Any = None,
        test_shards: Any = None,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        train_transforms: Steps = None,
        eval_transforms: Steps = None,
        num_workers: int = 2,
        train_size: int | None = None,
        val_size: int | None = None,
        test_size: int | None = None,
        shuffle_train: bool = True,
        shuffle_buffer_size: int | None = None,
        use_autopadding: bool = False,
        *,
        path: Url | None = None,
        kinds: Mapping[str, str] | None = None,
        seed: int | None = None,
        fields: Sequence[str] | None = None,
        shuffle: Literal["global", "window"] = "global",
        shuffle_window: int = 8,
        val_transforms: Steps = None,
        test_transforms: Steps = None,
        device_transforms: Steps = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Url | None = None,
        cache_size: int | str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_error_share: float = 0.05,
        allow_pickle: bool = False,
        limits: Mapping[str, int] | None = None,
        train_fingerprint: str | None = None,
        val_fingerprint: str | None = None,
        test_fingerprint: str | None = None,
        allow_data_change: bool = False,
        train_spec: Mapping[str, Any] | None = None,
        eval_spec: Mapping[str, Any] | None = None,
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
        multiprocessing_context: str | None = None,
        pin_memory: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        image_size: int | Sequence[int] | None = None,
        mask_size: int | Sequence[int] | None = None,
        timeout: float | None = None,
        encoder: Encoder | None = None,
        use_precomputed: bool | None = None,
        normalize_on_device: bool = False,
    ) -> None:
        super().__init__()
        store = Store(storage_options, cache_dir, cache_size)
        if path is not None:
            found = splits_at(store, path)
            train_shards = found.get("train") if train_shards is None else train_shards
            val_shards = found.get("val") if val_shards is None else val_shards
            test_shards = found.get("test") if test_shards is None else test_shards
        if train_shards is None and val_shards is None and test_shards is None:
            raise ConfigError(
                "Give a `path`, or at least one of train_shards, val_shards and test_shards."
            )
        require_positive(batch_size=batch_size, eval_batch_size=eval_batch_size)
        require_positive(shuffle_window=shuffle_window, prefetch_factor=prefetch_factor)
        require_positive(timeout=timeout or None)
        require_count(batch_size=batch_size, num_workers=num_workers, train_size=train_size)
        require_count(eval_batch_size=eval_batch_size, seed=seed, prefetch_factor=prefetch_factor)
        start_methods = (None, *get_all_start_methods())
        require_choice("multiprocessing_context", multiprocessing_context, start_methods)
        require_choice("shuffle", shuffle, ("global", "window"))
        require_choice("on_error", on_error, ("raise", "skip"))
        if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (world_size or 1):
            raise ConfigError("Give `rank` and `world_size` together, with 0 <= rank < world_size.")
        self.train_shards, self.val_shards, self.test_shards = train_shards, val_shards, test_shards
        self.batch_size, self.eval_batch_size = batch_size, eval_batch_size or batch_size
        self.train_size, self.val_size, self.test_size = train_size, val_size, test_size
        self.num_workers, self.shuffle_train = num_workers, shuffle_train
        self.shuffle_buffer_size = shuffle_buffer_size or 4 * batch_size
        self.collate_fn = collate_with_autopadding if use_autopadding else collate_with_batch_size
        self.image_size, self.mask_size = image_size, mask_size
        if use_precomputed not in (None, True, False):
            raise ConfigError(f"`use_precomputed` is true, false or null, not {use_precomputed!r}.")
        self.use_precomputed = None if use_precomputed is None else bool(use_precomputed)
        self.encoder = encoding.checked(encoder, self.use_precomputed)
        self._steps = {True: named_steps(train_transforms), False: named_steps(eval_transforms)}
        self._own_steps = {"val": val_transforms, "test": test_transforms}
        self._device_steps = device_steps(device_transforms)
        if normalize_on_device not in (True, False):
            raise ConfigError(
                f"`normalize_on_device` is true or false, not {normalize_on_device!r}."
            )
        self._normalize_on_device = bool(normalize_on_device)
        if normalize_on_device:
            self._device_steps.insert(0, Step(normalizing.OPTION, normalizing.Normalize()))
        self._specs = {True: spec.parse(train_spec or {}), False: spec.parse(eval_spec or {})}
        self._pins = {"train": train_fingerprint, "val": val_fingerprint, "test": test_fingerprint}
        self._fields = names(fields or ())
        self._window = shuffle_window if shuffle == "window" else None
        self._max_error_share = max_error_share
        parsed = {str(name): Kind.parse(kind) for name, kind in (kinds or {}).items() if kind}
        bounds = Limits.of(limits, allow_pickle)
        self._reading = ReadOptions(store, bounds, on_error == "skip", kinds=parsed)
        workers = WorkerOptions(0, prefetch_factor, persistent_workers, multiprocessing_context)
        self._running = dataclasses.replace(workers, timeout=timeout or None)
        self._pin_memory = pin_memory
        self._place = None if rank is None or world_size is None else (rank, world_size)
        self._given_seed = seed
        self._seed_fixed = self._agreed = False
        self._progress = TrainerProgress(0, allow_data_change)
        self._splits, self._configured = {}, {}
        self._loaders: dict[str, Loader] = {}
        transfer.add_hook(self)
        for split in SPLITS:
            self._sets(split)

    @property
    def seed(self) -> int:
        """The seed in use."""
        if not (self._seed_fixed or self._progress.resumed):
            default = os.environ.get("PL_GLOBAL_SEED", 0)
            self._progress.seed = int(default if self._given_seed is None else self._given_seed)
        return self._progress.seed

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != transfer.HOOK}
        return state | {"_splits": {}, "_loaders": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The hook is bound to its instance, so a copy needs its own."""
        vars(self).update(state)
        transfer.add_hook(self)

    def _agree(self) -> None:
        """All ranks take rank 0's seed."""
        if not self._agreed:
            self._progress.seed, self._agreed = ranks.gather(self.seed)[0], ranks.connected()
            self._seed_fixed = True

    def setup(self, stage: str | None = None) -> None:
        self._agree()
        transfer.hide_warning(self)
        if self.trainer is None:
            return
        if stage == "fit":
            fit_loop.check_supported(self.trainer)
            self._progress.fit_begins(self.trainer)
        callback.attach(self.trainer)

    def teardown(self, stage: str | None = None) -> None:
        while self._loaders:
            self._loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _loader(self, name: str) -> Loader:
        first, training, trainer = name not in self._loaders, name == "train", self.trainer
        pipeline, seed = self._open(name), self.seed
        pin = self._pin_memory
        if pin is None and trainer is not None:
            pin = trainer.strategy.root_device.type == "cuda"
        pin = pin and torch.cuda.is_available()
        options = LoaderOptions(
            pipeline,
            self._batch_size(name),
            dataclasses.replace(self._running, num_workers=self.num_workers, pin_memory=pin),
            self._progress if training else TrainerProgress(seed),
            self._collate_fn_of(name),
            self.train_size if training else None,
            self._place,
            functools.partial(self._check_spec, name) if self._specs[training] else None,
        )
        loader = self._loaders[name] = make_loader(options, trainer, self._device_steps)
        for logger in trainer.loggers if first and trainer else ():
            logger.log_hyperparams({f"{name}_fingerprint": pipeline.fingerprint})
        return loader

    def _evaluation_loaders(self, split: str) -> Any:
        if not isinstance(getattr(self, f"{split}_shards"), Mapping):
            return self._loader(split)
        return {name.partition("/")[2]: self._loader(name) for name in self._sets(split)}

    def _as_the_model_gets(self, batch: Any, name: str) -> Any:
        """A batch after the device steps, which does not count as a run of them."""
        return self._device_steps.run(batch, self.seed, name == "train", BatchPlace())

    def _check_spec(self, name: str, batch: Any) -> None:
        """On a copy, since device steps may work in place."""
        device = self.trainer.strategy.root_device if self.trainer else None
        copy = map_leaves(batch, lambda v: v.to(device, copy=True) if torch.is_tensor(v) else v)
        spec.check(self._as_the_model_gets(copy, name), self._specs[name == "train"], name)

    def train_dataloader(self) -> Loader:
        """This rank's training batches. All training loaders of a DataModule share one position."""
        self._agree()
        pipeline = self._open("train")
        if fit_loop.is_fitting(self.trainer):  # A subclass's `setup` may not have called ours.
            self._progress.attached = self.trainer
        if callers.in_batch_size_search():  # It doubles the size until that is past the split's.
            known = pipeline.items.size if pipeline.planned else self.train_size
            self.batch_size = min(self.batch_size, known or self.batch_size)
        return self._loader("train")

    def val_dataloader(self) -> Any:
        """This rank's validation batches, or a dict of loaders for named sets.

        `fit` does without validation if there is no such split.
        """
        if self.val_shards is None and fit_loop.is_fitting(self.trainer):
            return []
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        """This rank's test batches, or a dict of loaders for named sets."""
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        """The test batches or, without a test split, the validation batches."""
        return self._evaluation_loaders("val" if self.test_shards is None else "test")

    def _samples(self, name: str) -> Pipe:
        return all_samples(self._open(name, finished=True), self.seed, self._progress.now().epoch)

    def train_data_iterator(self) -> Pipe:
        """All training samples of the current epoch, after the sample steps."""
        return self._samples("train")

    def val_data_iterator(self, name: str | None = None) -> Pipe:
        """All validation samples, or those of a named set, after the sample steps."""
        return self._samples("val" if name is None else f"val/{name}")

    def test_data_iterator(self, name: str | None = None) -> Pipe:
        """All test samples, or those of a named set, after the sample steps."""
        return self._samples("test" if name is None else f"test/{name}")

    def _side_loader(
        self, name: str, batch_size: int | None = None, workers: int = 0, **more: Any
    ) -> Loader:
        """A loader for looking at a split, which leaves the training position alone."""
        size, progress = batch_size or self._batch_size(name), TrainerProgress(self.seed)
        progress.ranks_agree = True  # No other rank takes part.
        running = dataclasses.replace(self._running, num_workers=workers)
        options = LoaderOptions(
            self._open(name), size, running, progress, self._collate_fn_of(name)
        )
        return make_loader(dataclasses.replace(options, place=(0, 1), **more))

    def element_spec(self, split: str = "train") -> dict[str, spec.Spec]:
        """The `dtype` and `shape` of each field that the model gets, after all chains.

        An axis is None if it varies among the first few batches or the first 64 samples.
        """

        def observed(batch_size: int | None, count: int) -> list[dict[str, spec.Spec]]:
            batches = itertools.islice(self._side_loader(split, batch_size), count)
            return [spec.spec_of(self._as_the_model_gets(batch, split)) for batch in batches]

        found, uneven = observed(None, 4), split != "train" or bool(self._open(split).batcher)
        pads = self._collate_fn_of(split) is collate_with_autopadding
        free = spec.merge(observed(1, 64)) if pads else {}
        return spec.with_free_axes(spec.merge(found), free, uneven)

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state_dict() | {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self.trainer
        fitting = fit_loop.is_fitting(trainer)
        if fit_loop.is_running(trainer) and not fitting:
            return  # Evaluating a checkpoint says nothing of where a later `fit` begins.
        self._progress.load_state_dict(state_dict)
        if "train" in self._loaders:
            self._loaders["train"].load_state_dict(state_dict)
        if fitting:
            self._progress.attached = trainer
            self._progress.reopen_epoch(trainer)
            if state_dict.get("wrapped") and "trainer" not in state_dict:
                self._progress.resume_wrapped(trainer, may_rewind=True)

    def apply_device_transforms(
        self, batch: Any, *, training: bool | None = None, device: torch.device | str | None = None
    ) -> Any:
        """Finish a batch and run `device_transforms` in a plain loop, as Lightning does by itself.

        Call it once for each batch, in their order. `training` is by default that of the loader
        which gave the batch. With a `device`, the batch is first moved there, without blocking if
        that is a GPU.
        """
        if device is not None:
            # A copy to the CPU that does not block could be read before it has arrived.
            move: Any = {"device": device, "non_blocking": torch.device(device).type == "cuda"}
            batch = map_leaves(batch, lambda v: v.to(**move) if torch.is_tensor(v) else v)
        return self._device_steps.finish(batch, self.seed, training)
