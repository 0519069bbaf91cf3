"""Which field each member belongs to, where that depends on the other members of the dataset.

A bare picture is a member with only an extension, such as `0.jpg`. If no sample has two of them,
they are one field whatever their formats. Otherwise they may be a photograph and its mask.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ocl_data.shards.codecs import Codec, codec_of, decoder_of, parse_layout, video_codec
from ocl_data.shards.codecs.image import ImageFile
from ocl_data.shards.index import Index

BARE = ""  # The group of the bare pictures.
ANY_PICTURE = "image"  # Asks for a sample's one bare picture, unless a member has this name.


def group_of(name: str) -> str:
    """Members of one group are the same field, unless a sample has two of them."""
    codec = decoder_of(name)
    return BARE if isinstance(codec, ImageFile) and name.count(".") == codec.zipped else codec.field


class Naming(NamedTuple):
    """The member names of a dataset or of one sample, and what decides their fields."""

    names: tuple[str, ...]
    crowded: frozenset[str] = frozenset()  # The groups of which some sample has two members.
    as_bytes: frozenset[str] = frozenset()  # Members that are not decoded unless a field asks.
    videos: frozenset[str] = frozenset()  # Video files that have packet tables.
    ids: frozenset[str] = frozenset()  # Image and video files in fields of the kind `ids`.

    @classmethod
    def of_sample(cls, names: Iterable[str]) -> "Naming":
        names = tuple(names)
        counts = Counter(map(group_of, names))
        return cls(names, frozenset(group for group, count in counts.items() if count > 1))

    @property
    def pictures(self) -> list[str]:
        """The bare pictures."""
        return [name for name in self.names if group_of(name) == BARE and name not in self.videos]

    def has(self, field: str) -> bool:
        """Whether some member's name is this, up to a dot."""
        return any(f"{name}.".startswith(f"{field}.") for name in self.names)

    def decoder(self, name: str) -> Codec:
        """Where decoding would give a sample the same field twice, format 1 is followed."""
        if name in self.videos and (video := video_codec(name)):
            return video
        group = group_of(name)
        return codec_of(name) if group != BARE and group in self.crowded else decoder_of(name)

    def unasked(self) -> dict[str, Codec]:
        """Each member's codec when no fields are named."""
        codecs = {name: self.decoder(name) for name in self.names}
        codecs |= {name: codec_of(name) for name in self.as_bytes.intersection(codecs)}
        pictures = [codecs[name] for name in self.pictures if isinstance(codecs[name], ImageFile)]
        if BARE in self.crowded or not pictures:
            return codecs
        # Not `webp` and the like, since asking for those gives bytes.
        used = {codec.field for codec in pictures}
        free = [name for name in (ANY_PICTURE, "jpg", "png") if not self.has(name)]
        field = [*(end for end in ImageFile.extensions if end in used), *free, min(used)][0]
        return codecs | {codec.name: codec._replace(field=field) for codec in pictures}

    def picture_asked(self, fields: Collection[str]) -> str | None:
        """The one of `fields` that stands for a sample's bare picture, whatever its format."""
        asked = {field for field in fields if field in ImageFile.extensions}
        if not asked and ANY_PICTURE in fields:
            asked = {ANY_PICTURE}
        others = {decoder_of(name).field for name in self.names if group_of(name) != BARE}
        if len(asked) != 1 or asked & others or (ANY_PICTURE in asked and self.has(ANY_PICTURE)):
            return None
        return asked.pop()


def decodes_to_colours(name: str) -> bool:
    """Whether a member is an image or a video file."""
    return isinstance(decoder_of(name), ImageFile) or video_codec(name) is not None


def crowded_groups(layers: Sequence[Index]) -> frozenset[str]:
    """The groups of which some row has two members, in these indexes of the same rows."""
    groups = defaultdict[str, set[str]](set)
    for name in (name for index in layers for name in index.names):
        groups[group_of(name)].add(name)

    def is_crowded(names: set[str]) -> bool:
        rows = []
        for index in layers:
            chosen = np.array([name in names for name in index.names], bool)
            members = np.flatnonzero(chosen[index.arrays["members"]["name"]])
            rows.append(index.arrays["members_starts"].searchsorted(members, "right"))
            index.release()
        return bool(np.bincount(np.concatenate(rows)).max(initial=0) > 1)

    return frozenset(g for g, names in groups.items() if len(names) > 1 and is_crowded(names))


def naming_of_index(index: Index) -> Naming:
    """For a new manifest. A group without any layout was stored as bytes, and stays so."""
    members, known = index.arrays["members"], np.diff(index.arrays["layouts_starts"]) > 0
    numbers = np.unique(members["name"][known[members["layout"]]]).tolist()
    crowded = crowded_groups([index])
    described = {index.names[number] for number in numbers}
    groups = set(map(group_of, described)) - crowded
    as_bytes = (n for n in index.names if n not in described and group_of(n) not in groups)
    return Naming(tuple(index.names), crowded, frozenset(as_bytes), _videos_of(index))


def _videos_of(index: Index) -> frozenset[str]:
    """The names of video files with packet tables, in fields where not every file is damaged."""
    fields, sound, members = dict[str, str](), set[str](), index.arrays["members"]
    for number, name in enumerate(index.names):
        if video := video_codec(name):
            with_table = (members["name"] == number) & (np.diff(index.arrays["frames_starts"]) > 0)
            for layout in map(index.layout, np.unique(members["layout"][with_table]).tolist()):
                fields[name] = video.field
                sound.update([video.field] if parse_layout(layout)[1][0] else ())
    return frozenset(name for name, field in fields.items() if field in sound)
