"""Which members a list of fields asks for."""

import functools
from collections.abc import Collection, Mapping, Sequence

from ocl_data.errors import DataError
from ocl_data.shards.codecs import codec_of
from ocl_data.types import Sample


class Selection:
    """Matches fields against member names. With no fields, everything is chosen.

    A field matches a whole name or a name up to a dot. Failing that, `objects.bbox` is the entry
    `bbox` of `objects.npz` or `objects.json`. Failing that too, it is a bare prefix, as in OCLF.
    """

    def __init__(self, names: Sequence[str], fields: Collection[str] | None) -> None:
        stored = list(map(codec_of, names))
        chosen = {codec for codec in stored if fields is None or codec.name.startswith("_")}
        self._entries: dict[str, str] = {}  # Such as `objects.bbox`, with `objects`.
        self.unmatched = []
        for field in fields or ():
            found = [c for c in stored if f"{c.name}.".startswith(f"{field}.") or c.field == field]
            holders = [c for c in stored if c.has_entries and field.startswith(f"{c.field}.")]
            if not found and holders:
                self._entries[field] = holders[0].field
                continue
            found = found or [codec for codec in stored if codec.name.startswith(field)]
            chosen.update(found)
            if not found and field != "__key__":
                self.unmatched.append(field)
        self._holders_only = set(self._entries.values()) - {codec.field for codec in chosen}
        chosen.update(codec for codec in stored if codec.field in self._entries.values())
        self.codecs = {codec.name: codec for codec in chosen}

    def finish(self, sample: Sample) -> Sample:
        """Lift the entries that were asked for out of the members that hold them."""
        for field, holder in self._entries.items():
            value, path = sample.get(holder), field[len(holder) + 1 :]
            while isinstance(value, Mapping) and path not in value and "." in path:
                first, _, path = path.partition(".")
                value = value.get(first)
            if isinstance(value, Mapping) and path in value:
                sample[field] = value[path]
        for holder in self._holders_only:
            sample.pop(holder, None)
        return sample


select = functools.lru_cache(maxsize=1024)(Selection)  # For tuples, once for each sample.


def stored_twice(where: str, field: str) -> DataError:
    return DataError(
        f"{where}: two members both decode to the field {field!r}. Ask for one of them by its "
        "full name, extension included, in `fields`."
    )
