"""The part of the DataModule that turns its arguments into a pipeline for each split."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from omegaconf import ListConfig

from ocl_data.config import from_config
from ocl_data.convert import registry
from ocl_data.datasets import encoding, normalizing
from ocl_data.datasets.device import DeviceSteps
from ocl_data.datasets.evaluation_sets import DataSet, SetRecipe, named_sets
from ocl_data.errors import ConfigError, NotFoundError, require_choice
from ocl_data.loading.chain import Step, Steps, named_steps
from ocl_data.loading.collate import CollateFn, Collation
from ocl_data.loading.mix import Mix
from ocl_data.loading.pipeline import Pipeline, PipelineOptions, build_pipeline
from ocl_data.loading.precomputed import use_precomputed
from ocl_data.loading.sources.base import ReadOptions
from ocl_data.preprocessing.encoders import Encoder
from ocl_data.shards.read.locations import NoShardsError
from ocl_data.steps.fields import FieldInfo
from ocl_data.storage import urls
from ocl_data.types import names

log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test")


class FixedSteps(list[Any]):
    """A DataModule's steps in order. An edit is refused, since no loader would see it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__(step.transform for step in steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A DataModule's steps cannot be changed. Make a new one with your steps.")

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse


def _contents(data: Any) -> Iterator[object]:
    """What a split's data consists of now, so that an edit in place is noticed."""
    if isinstance(data, Mix):
        yield data.size
        for name, part in data.parts.items():
            yield from (name, part.weight, part.fingerprint, *part.fields)
            yield from (value for step in named_steps(part.transforms) for value in step)
            yield from _contents(part.shards)
    elif isinstance(data, list | tuple | ListConfig):
        yield from (len(data), *data)
    else:
        yield from (data, len(data) if hasattr(data, "__len__") else None)


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Samples, datasets and steps are compared by identity, since their `==` may do anything."""
    plain = (str, int, float, os.PathLike)
    return len(first) == len(second) and all(
        a is b or (isinstance(a, plain) and isinstance(b, plain) and a == b)
        for a, b in zip(first, second, strict=True)
    )


class SplitOpener:
    """Knows no trainer. `WebdatasetDataModule` sets the attributes, and users may change some."""

    batch_size: int
    eval_batch_size: int
    num_workers: int
    shuffle_train: bool
    shuffle_buffer_size: int
    collate_fn: CollateFn
    use_precomputed: bool | None
    encoder: Encoder | None
    _overrides: Sequence[str] = ()  # Those that `from_config` made it of.
    _steps: dict[bool, list[Step]]  # For training, and for evaluation.
    _own_steps: dict[str, Steps]
    _device_steps: DeviceSteps
    _normalize_on_device: bool
    _pins: dict[str, str | None]
    _fields: tuple[str, ...]
    _window: int | None
    _max_error_share: float
    _reading: ReadOptions
    _configured: dict[tuple[str, ...], DataSet]  # By their split and their overrides.
    _splits: dict[str, tuple[list[object], Pipeline]]  # With what each was opened from.

    @property
    def train_transforms(self) -> list[Any]:
        """The training steps, in order."""
        return FixedSteps(self._steps[True])

    @property
    def eval_transforms(self) -> list[Any]:
        """The evaluation steps, in order."""
        return FixedSteps(self._steps[False])

    def __str__(self) -> str:
        """Unlike Lightning's, this opens nothing and waits for no other rank."""
        lines = [f"{type(self).__name__} with {self.num_workers} worker(s)"]
        for name, given in (entry for split in SPLITS for entry in self._sets(split).items()):
            located = isinstance(given.shards, str | os.PathLike)
            shards = urls.redact(str(given.shards)) if located else type(given.shards).__name__
            steps = [type(step.transform).__name__ for step in self._steps_of(name)]
            lines.append(f"{name}: {shards} in batches of {self._batch_size(name)}, steps {steps}")
        return "\n  ".join(lines)

    def _sets(self, split: str) -> dict[str, DataSet]:
        """A split's data by name: the split's own, or those of its sets, such as `val/coco`."""
        data, pin = getattr(self, f"{split}_shards"), self._pins[split]
        if not isinstance(data, Mapping):
            return {} if data is None else {split: DataSet(data, fingerprint=pin)}
        if split == "train":
            raise ConfigError("`train_shards` is one split. To train on several, give a `Mix`.")
        if pin is not None:
            raise ConfigError(f"Give each set its own `fingerprint`, not `{split}_fingerprint`.")
        if getattr(self, f"{split}_size") is not None:
            raise ConfigError(f"`{split}_size` cannot count several sets. Set it to null.")
        return named_sets(split, data, functools.partial(self._configured_set, split))

    def _configured_set(self, split: str, overrides: tuple[str, ...]) -> DataSet:
        """A split of another config. Our batch size is its default."""
        overrides = (f"dataset.batch_size={self.eval_batch_size}", *overrides)
        if (known := self._configured.get((split, *overrides))) is not None:
            return known
        other = from_config(*overrides)
        if not isinstance(other, SplitOpener) or list(other._sets(split)) != [split]:
            raise ConfigError(
                f"Its config must have one {split} split. Set `{split}_shards` in it."
            )
        if len(other._device_steps):
            raise ConfigError(
                "Its config has device steps, which a set cannot have of its own. Give "
                "`device_transforms` or `normalize_on_device` to the DataModule that has the set."
            )
        recipe = SetRecipe(
            other._steps_of(split),
            other._reading.kinds,
            other.collate_fn,
            other.encoder,
            overrides[1:],
        )
        found = self._configured[(split, *overrides)] = dataclasses.replace(
            other._set(split), fields=other._fields, batch_size=other.eval_batch_size, recipe=recipe
        )
        return found

    def _collate_fn_of(self, name: str) -> CollateFn:
        return recipe.collate_fn if (recipe := self._set(name).recipe) else self.collate_fn

    def _set(self, name: str) -> DataSet:
        require_choice("split", split := name.partition("/")[0], SPLITS)
        if not (sets := self._sets(split)):
            raise ConfigError(f"There is no {split} split. Set `{split}_shards`.")
        require_choice("split", name, list(sets))
        return sets[name]

    def _steps_of(self, name: str) -> list[Step]:
        steps = self._steps[name == "train"]
        if own := named_steps(self._own_steps.get(name.partition("/")[0])):
            steps = named_steps(dict([*steps, *own]))
        return self._set(name).steps(steps)

    def _batch_size(self, name: str) -> int:
        usual = self.batch_size if name == "train" else self.eval_batch_size
        return self._set(name).batch_size or usual

    def _overrides_for(self, name: str) -> list[str]:
        """With which the command `precompute` stores a split's features. Empty if unknown."""
        if (recipe := self._set(name).recipe) and recipe.encoder:
            others = (split for split in SPLITS if split != name.partition("/")[0])
            return [*recipe.overrides, *(f"dataset.{split}_shards=null" for split in others)]
        found = list(self._overrides) or encoding.hydra_overrides()
        if found and name != "train" and encoding.crops_at_random(self._steps[True]):
            found.append("dataset.train_shards=null")  # It would be refused.
        return list(dict.fromkeys(found))

    def _open(self, name: str, finished: bool = False) -> Pipeline:
        """The split as the attributes describe it now. It is opened again only if they change.

        With `finished`, its steps leave nothing to the device.
        """
        as_uint8 = self._normalize_on_device and not finished
        entry = f"uint8 {name}" if as_uint8 else name
        given, training = self._set(name), name == "train"
        shuffle = training and self.shuffle_train
        steps = self._steps_of(name)
        settings = [shuffle, self.shuffle_buffer_size, given.fingerprint, *_contents(given.shards)]
        settings += [*names(given.fields or ()), *(value for step in steps for value in step)]
        encoder = (given.recipe and given.recipe.encoder) or self.encoder
        settings += [self.use_precomputed, encoder]
        if as_uint8 and Collation.of(self.collate_fn).function:
            raise ConfigError(
                "Your `collate_fn` would get uint8 images. Turn off `normalize_on_device`, or do "
                "its work in `device_transforms`."
            )
        if entry in self._splits and _are_same(self._splits[entry][0], settings):
            return self._splits[entry][1]
        reading = dataclasses.replace(self._reading, scattered=shuffle and not self._window)
        fields = (*self._fields, *names(given.fields or ()))
        if given.recipe:
            reading = dataclasses.replace(reading, kinds=given.recipe.kinds)
            fields = names(given.fields)
        options = PipelineOptions(
            name=name,
            reading=reading,
            training=training,
            shuffle=shuffle,
            window=self._window,
            buffer_size=self.shuffle_buffer_size,
            fields=fields,
            device_steps=self._device_steps,
            fingerprint=None if given.fingerprint is None else str(given.fingerprint),
            max_error_share=self._max_error_share,
            change_step=functools.partial(encoding.with_features, encoder, name)
            if encoder
            else None,
        )
        data = given.shards
        try:
            if as_uint8:
                data, steps = normalizing.without_normalizing(data, steps, options)
            pipeline = build_pipeline(data, steps, options)
        except NoShardsError as error:
            command = registry.command_for(error.folder)
            remedy = f"Make it with `{command}`" if command else "Write it with `ocl-data convert`"
            problem = f"{error} {remedy}, or check DATASET_PREFIX."
            raise NotFoundError(urls.redact(problem)) from None
        if encoder:
            encoding.require_followed(pipeline, encoder)
        if self.use_precomputed is not False:
            pipeline = use_precomputed(pipeline, always=bool(self.use_precomputed or encoder))
            if encoder:
                encoding.require_stored(pipeline, self._overrides_for(name))
        self._splits[entry] = settings, pipeline
        how = "planned" if pipeline.planned else f"streamed, because {pipeline.streamed_because}"
        log.info("The %s split is %s.", name, how)
        if (size := getattr(self, f"{name}_size", None)) is not None:
            pipeline.warn_if_unused(size)
        return pipeline

    def batch_fields(self, split: str = "train") -> dict[str, FieldInfo]:
        """What is known of each field that the model gets, such as its kind and its void value."""
        return Collation.of(self._collate_fn_of(split)).marked(self._open(split).batch_fields)

    def fingerprint(self, split: str = "train") -> str:
        """Identifies a split's shards and columns by their content. A named set is `val/NAME`."""
        return self._open(split).fingerprint
