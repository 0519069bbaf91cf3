"""Which members a list of fields asks for."""

from collections.abc import Collection, Mapping, Sequence

from ocl_data.errors import DataError
from ocl_data.shards.codecs import Codec, codec_of
from ocl_data.types import Sample


class Selection:
    """Matches fields against member names. With no fields, everything is chosen.

    A field matches a whole name or a name up to a dot. Failing that, `objects.bbox` is the entry
    `bbox` of `objects.npz` or `objects.json`. Failing that too, it is a bare prefix, as in OCLF.
    """

    def __init__(self, names: Sequence[str], fields: Collection[str] | None) -> None:
        chosen = {name for name in names if fields is None or name.startswith("_")}
        entries: dict[str, str] = {}
        self.unmatched = []
        for field in fields or ():
            found = [n for n in names if f"{n}.".startswith(f"{field}.") or _field(n) == field]
            holders = [n for n in names if _holds(codec_of(n), field)]
            if not found and holders:
                entries[field] = _field(holders[0])
                continue
            found = found or [name for name in names if name.startswith(field)]
            chosen.update(found)
            if not found and field != "__key__":
                self.unmatched.append(field)
        self._entries = entries
        self._holders_only = set(entries.values()) - set(map(_field, chosen))
        chosen.update(name for name in names if _field(name) in entries.values())
        self.codecs = {name: codec_of(name) for name in chosen}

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


def _field(name: str) -> str:
    return codec_of(name).field


def _holds(codec: Codec, field: str) -> bool:
    return codec.kind in ("npz", "json") and field.startswith(f"{codec.field}.")


def stored_twice(where: str, field: str) -> DataError:
    return DataError(
        f"{where}: two members both decode to the field {field!r}. Ask for one of them by its "
        "full name, extension included, in `fields`."
    )
