"""Notes on what a conversion did to a sample's files, or found odd in them.

A note is part of the sample's origin. So it stays in the index, where `ocl-data get` shows it, and
can be counted at the end, whichever process or earlier run made the sample.
"""

import logging
import os
from collections.abc import Sequence

from ocl_data.shards.index import Index

log = logging.getLogger(__name__)
_LISTED = 10  # Names in one message.
TURNED = "turned upright"
SIDEWAYS = "EXIF orientation not applied"
WHITE_IS_1 = "mask value 255 stored as 1"
FROM_COLOURS = "mask colours stored as ids"
NO_PIXELS = "object without pixels"
NO_SIZE = "no size in the annotation"
OTHER_SIZE = "another size in the annotation"
GAPS = "gaps in the frames' numbers"
DROPPED_MASKS = "masks of dropped frames left out"
_MEANINGS = {
    TURNED: "had an EXIF orientation, and are stored upright as lossless PNG, which is larger. "
    "`--exif ignore` keeps the files and their pixels as they are",
    SIDEWAYS: "have an EXIF orientation that is not applied, as their annotations or --exif "
    "say, so they do not load upright",
    WHITE_IS_1: "have masks of 0 and 255, stored as 0 and 1, since 255 means void. If it is void "
    "here too, pass `--mask-values ids`",
    FROM_COLOURS: "have masks in colour, stored as the ids that those colours have in the palette",
    NO_PIXELS: "have an object whose outline or box is too thin to cover a pixel, so its mask is "
    "empty",
    NO_SIZE: "have no size in their annotation, so boxes are relative to the picture's own",
    OTHER_SIZE: "have another size in their annotation, to which their boxes are relative",
    GAPS: "have uneven gaps in the numbers of their frames, and a clip runs on across a gap",
    DROPPED_MASKS: "have masks of frames that `--fps` drops, and those masks are not stored. To "
    "keep them, choose a rate that keeps their frames",
}


def some(names: Sequence[str]) -> str:
    more = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def origin(source: str, *notes: str) -> str:
    """A sample's `__origin__`. Empty notes are left out."""
    text = os.fsencode(source).decode(errors="backslashreplace")  # A name may not be UTF-8.
    return text + "".join(f" [{note}]" for note in dict.fromkeys(notes) if note)


def report(index: Index, where: str) -> None:
    """Warn once of each kind of note in a split."""
    origins = index.arrays["origins"].tobytes()
    for note, meaning in _MEANINGS.items():
        if (at := origins.find(tag := f" [{note}]".encode())) >= 0:
            row = int(index.arrays["origins_starts"].searchsorted(at, "right")) - 1
            first = index.text("origins", row).partition(" [")[0]
            log.warning(
                "%s: %d sample(s), such as %s, %s.", where, origins.count(tag), first, meaning
            )
