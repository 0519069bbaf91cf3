"""Several named sets in place of `val_shards` or `test_shards`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ocl_data.errors import ConfigError, require_count, require_known, require_positive, suggest
from ocl_data.loading.chain import Step, Steps, named_steps
from ocl_data.loading.collate import CollateFn
from ocl_data.preprocessing.encoders import Encoder
from ocl_data.types import Kind, names

_SETTINGS = ("shards", "overrides", "transforms", "fields", "batch_size", "fingerprint")


@dataclass(frozen=True)
class SetRecipe:
    """What a set that is given as overrides takes from its config, in place of the DataModule's."""

    steps: list[Step]
    kinds: Mapping[str, Kind]
    collate_fn: CollateFn
    encoder: Encoder | None  # Without one, it has the DataModule's.
    overrides: Sequence[str]


@dataclass(frozen=True)
class DataSet:
    """The shards of a split or of one named set, with what applies to them alone."""

    shards: Any
    transforms: Steps = None
    fields: Sequence[str] = ()
    batch_size: int | None = None
    fingerprint: str | None = None
    recipe: SetRecipe | None = None

    def steps(self, shared: list[Step]) -> list[Step]:
        """Its own steps join the shared ones by name, and None removes one."""
        shared = self.recipe.steps if self.recipe else shared
        if not self.transforms:
            return shared
        if not isinstance(self.transforms, Mapping):  # A list has no names to join by.
            return [*shared, *(Step(f"own.{n}", s) for n, s in named_steps(self.transforms))]
        own = {str(name): step for name, step in self.transforms.items()}
        known = [step.name for step in shared]
        removed = {name for name, step in own.items() if step is None}
        if unknown := sorted(removed - set(known)):
            name = unknown[0]
            raise ConfigError(
                f"There is no step {name!r} to remove, only {known}.{suggest(name, known)}"
            )
        if own.keys() == removed:
            return [step for step in shared if step.name not in removed]
        return named_steps({**dict(shared), **own})


def _of_overrides(
    where: str, entry: Mapping[str, Any], configured: Callable[[tuple[str, ...]], DataSet]
) -> DataSet:
    """The entry's other settings go before the config's."""
    own = {name: value for name, value in entry.items() if value is not None}
    overrides = own.pop("overrides")
    if "shards" in own:
        raise ConfigError(f"{where} has `shards` and `overrides`. Give the shards as an override.")
    if isinstance(overrides, str | Mapping) or not all(isinstance(o, str) for o in overrides):
        raise ConfigError(
            f"{where} needs `overrides` as a list of texts: ['dataset=coco', 'recipe=spot_coco']."
        )
    try:
        found = configured(tuple(overrides))
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from error
    own["fields"] = (*found.fields, *names(own.get("fields", ())))
    return replace(found, **own)


def named_sets(
    split: str, given: Mapping[str, Any], configured: Callable[[tuple[str, ...]], DataSet]
) -> dict[str, DataSet]:
    """By names such as `val/coco`. An entry is shards, or a dict of settings.

    `configured` gives this split of the config that some overrides compose.
    """
    sets = {}
    for name, entry in given.items():
        where = f"The set {name!r} of `{split}_shards`"
        if entry is None:
            continue
        if name in _SETTINGS:
            raise ConfigError(
                f"{where} has the name of a setting. Put the settings under a name of your own, "
                f"as in {split}_shards={{mine: {{{name}: ...}}}}."
            )
        entry = entry if isinstance(entry, Mapping) else {"shards": entry}
        require_known(where, entry, _SETTINGS)
        require_positive(batch_size=entry.get("batch_size"))
        require_count(batch_size=entry.get("batch_size"))
        if entry.get("overrides") is not None:
            sets[f"{split}/{name}"] = _of_overrides(where, entry, configured)
        elif entry.get("shards") is None:
            raise ConfigError(f"{where} needs `shards` or `overrides`.")
        else:
            sets[f"{split}/{name}"] = DataSet(
                **{n: v for n, v in entry.items() if n != "overrides"}
            )
    if not sets:
        raise ConfigError(f"`{split}_shards` names no set. Add one, or set it to null.")
    return sets
