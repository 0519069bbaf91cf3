"""Which members a list of fields asks for."""

import functools
from collections.abc import Collection, Mapping

from ocl_data.errors import DataError
from ocl_data.shards.codecs import Codec, codec_of, decoder_of, shape, video_codec
from ocl_data.shards.codecs.ids import as_ids
from ocl_data.shards.naming import BARE, Naming
from ocl_data.types import Sample


class Selection:
    """Matches fields against member names. With no fields, everything is chosen.

    A field matches a whole name or a name up to a dot. Failing that, `objects.bbox` is the entry
    `bbox` of `objects.npz` or `objects.json`. Failing that too, it is a bare prefix, as in OCLF.
    `video.shape` is the shape of `video`.

    Attributes:
        codecs: For each chosen member, the codec that reads it. Its `field` names the result.
        readings: Those, and further codecs for members that are also asked for as bytes or shapes.
        unmatched: The fields that match nothing.
    """

    def __init__(self, naming: Naming, fields: Collection[str] | None) -> None:
        self.naming = naming
        self._entries: dict[str, str] = {}  # Such as `objects.bbox`, with `objects`.
        self.unmatched: list[str] = []
        stored = list(map(codec_of, naming.names))
        always = {codec.name: codec for codec in stored if codec.name.startswith("_")}
        decoded: dict[str, Codec] = {}
        shapes: dict[str, Codec] = {}
        plain = naming.unasked() if fields is None else always
        one_picture = naming.pictures and BARE not in naming.crowded
        picture = naming.picture_asked(fields or ()) if one_picture else None
        for field in fields or ():
            found = [c for c in stored if f"{c.name}.".startswith(f"{field}.") or c.field == field]
            holders = [c for c in stored if c.has_entries and field.startswith(f"{c.field}.")]
            if not found and holders:
                self._entries[field] = holders[0].field
                continue
            if not found and field.endswith(shape.SUFFIX) and (made := self._shapes(field)):
                shapes |= made
                continue
            found = found or [codec for codec in stored if codec.name.startswith(field)]
            found = found or [codec for codec in stored if self._is_video(codec.name, field)]
            if field == picture:
                decoded |= {n: decoder_of(n)._replace(field=field) for n in naming.pictures}
                found = [codec for codec in found if codec.name not in naming.pictures]
            elif not found and field != "__key__":
                self.unmatched.append(field)
            for codec in found:
                decoder = naming.decoder(codec.name)
                if decoder.bytes_in_format_1 and decoder.field == field != codec.field:
                    decoded[codec.name] = decoder
                else:
                    plain[codec.name] = codec
        chosen = {codec.field for codec in (*plain.values(), *decoded.values())}
        self._holders_only = set(self._entries.values()) - chosen
        plain |= {codec.name: codec for codec in stored if codec.field in self._entries.values()}
        self.codecs: dict[str, Codec] = plain | decoded
        for chosen_codecs in self.codecs, shapes:
            chosen_codecs |= {n: as_ids(c) for n, c in chosen_codecs.items() if n in naming.ids}
        also_bytes = {n: c for n, c in plain.items() if n in decoded and type(c) is Codec}
        self.readings = self.codecs, also_bytes, shapes
        self.members = {*self.codecs, *shapes}

    def _is_video(self, name: str, field: str) -> bool:
        """Such as `video.mp4`, or a bare `mp4`, for `video`. A GIF counts if it has a table."""
        video = video_codec(name)
        is_picture = name.lower().endswith("gif") and name not in self.naming.videos
        return video is not None and video.field == field and not is_picture

    def _shapes(self, field: str) -> dict[str, Codec]:
        whole = field.removesuffix(shape.SUFFIX)
        return {
            name: shape.Shape(*codec._replace(field=field))
            for name, codec in Selection(self.naming, [whole]).codecs.items()
            if (codec.field == whole and type(codec) is not Codec) or self._is_video(name, whole)
        }

    @property
    def fields(self) -> set[str]:
        """The fields of a sample that has every member and entry."""
        read = {codec.field for codecs in self.readings for codec in codecs.values()}
        return read - self._holders_only | set(self._entries)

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


@functools.lru_cache(maxsize=1024)
def select(
    names: tuple[str, ...], fields: tuple[str, ...] | None, pictures_apart: bool = False
) -> Selection:
    """For the members of one sample. With `pictures_apart`, no bare picture stands for another."""
    naming = Naming.of_sample(names)
    if pictures_apart:
        naming = naming._replace(crowded=naming.crowded | {BARE})
    return Selection(naming, fields)


def stored_twice(where: str, field: str) -> DataError:
    return DataError(
        f"{where}: two members both decode to the field {field!r}. Ask for one of them by its "
        "full name, extension included, in `fields`."
    )
