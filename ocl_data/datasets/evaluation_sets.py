"""Several named sets in place of `val_shards` or `test_shards`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ocl_data.errors import ConfigError, require_count, require_known, require_positive, suggest
from ocl_data.loading.chain import Step, Steps, named_steps


@dataclass(frozen=True)
class DataSet:
    """The shards of a split or of one named set, with what applies to them alone."""

    shards: Any
    transforms: Steps = None
    fields: Sequence[str] = ()
    batch_size: int | None = None
    fingerprint: str | None = None

    def steps(self, shared: list[Step]) -> list[Step]:
        """Its own steps join the shared ones by name, and None removes one."""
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


def named_sets(split: str, given: Mapping[str, Any]) -> dict[str, DataSet]:
    """By names such as `val/coco`. An entry is shards, or a dict of `DataSet`'s fields."""
    sets, known = {}, [field.name for field in fields(DataSet)]
    for name, entry in given.items():
        where = f"The set {name!r} of `{split}_shards`"
        if entry is None:
            continue
        if name in known:
            raise ConfigError(
                f"{where} has the name of a setting. Put the settings under a name of your own, "
                f"as in {split}_shards={{mine: {{shards: ...}}}}."
            )
        entry = entry if isinstance(entry, Mapping) else {"shards": entry}
        require_known(where, entry, known)
        if entry.get("shards") is None:
            raise ConfigError(f"{where} needs `shards`.")
        require_positive(batch_size=entry.get("batch_size"))
        require_count(batch_size=entry.get("batch_size"))
        sets[f"{split}/{name}"] = DataSet(**entry)
    if not sets:
        raise ConfigError(f"`{split}_shards` names no set. Add one, or set it to null.")
    return sets
