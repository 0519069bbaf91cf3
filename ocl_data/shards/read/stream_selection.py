"""Chooses the members of samples that come one by one, when the later ones are not known."""

from collections.abc import Collection, Iterable

from ocl_data.errors import ConfigError
from ocl_data.shards.codecs import decoder_of
from ocl_data.shards.naming import ANY_PICTURE
from ocl_data.shards.read.selection import Selection, select


class StreamSelection:
    """A lone `0.png` may be a picture, or the mask of a sample that lacks its `0.jpg`.

    Only the whole dataset tells which. So one format stands for another only if `fields` asks for
    `image`, or with `provisional`, which is for a caller that can undo its work. If a later sample
    shows that this was wrong, it raises.
    """

    def __init__(self, fields: Collection[str] | None, *, provisional: bool = False) -> None:
        self._fields, self._provisional = None if fields is None else tuple(fields), provisional
        self._apart = False  # Whether the bare pictures are known to be separate fields.
        self._stood_in = ""  # A member that was given under another name.
        self._first: tuple[str, str] | None = None  # Without fields: a bare picture and its field.
        self._checked: dict[tuple[str, ...], Selection] = {}

    def of(self, members: Iterable[str], where: str, key: str) -> Selection:
        names = tuple(members)
        if (selection := self._checked.get(names)) is None:
            self._check(select(names, self._fields), f"{where}, sample {key!r}")
            if len(self._checked) > 1024:
                self._checked.clear()
            selection = self._checked[names] = select(names, self._fields, self._apart)
        return selection

    def _check(self, alone: Selection, where: str) -> None:
        naming, fields = alone.naming, self._fields or ()
        pictures, asked = naming.pictures, naming.picture_asked(fields)
        if len(pictures) > 1 or (ANY_PICTURE in fields and naming.has(ANY_PICTURE)):
            if self._stood_in or asked == ANY_PICTURE:
                stood_in = self._stood_in
                earlier = f", unlike an earlier one with {stood_in!r}" if stood_in else ""
                raise ConfigError(
                    f"{where} has {list(naming.names)}{earlier}, so it is not clear which picture "
                    "is meant. Name each picture in `fields`, such as 'jpg' and 'png'."
                )
            self._apart = True
            self._checked.clear()
        if self._apart or not pictures:
            return
        [name] = pictures
        if self._fields is None:
            self._first = self._first or (name, alone.codecs[name].field)
            if not self._provisional and self._first[1] != alone.codecs[name].field:
                raise _cannot_know(where, name, self._first[0])
        elif asked and asked != decoder_of(name).field:
            if not self._provisional and asked != ANY_PICTURE:
                raise _cannot_know(where, name, asked)
            self._stood_in = name


def _cannot_know(where: str, found: str, expected: str) -> ConfigError:
    return ConfigError(
        f"{where} has a .{found} and no .{expected}. A stream cannot tell whether that is the same "
        "field in another format, or another field, such as a mask. If each sample has one "
        f"picture, ask for it as {ANY_PICTURE!r} in `fields` or in your steps. Otherwise give the "
        "tars an index with `ocl-data convert webdataset`."
    )
