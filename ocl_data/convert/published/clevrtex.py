"""ClevrTex (Karazija, Laina and Rupprecht, 2021)."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ocl_data.convert import notes
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import read_picture
from ocl_data.convert.formats.text import as_utf8_json
from ocl_data.convert.source import PICTURES_AND_MASKS, Download, Job, Raw, Source
from ocl_data.types import Sample

_HOST = "https://thor.robots.ox.ac.uk/datasets/clevrtex"
_KEEP = ("*[0-9].json", "*_flat.png", "*_" + "[0-9]" * 6 + ".png")  # Not the other render passes.


def _make(record: tuple[int, MaskReader, str]) -> Sample:
    number, masks, stem = record
    mask = masks(f"{stem}_flat.png")
    image = read_picture(masks.files, f"{stem}.png", masks.exif, [mask.annotated])
    scene = masks.files.parse(f"{stem}.json", as_utf8_json)
    origin = notes.origin(f"{stem}.png", image.note, mask.note)
    named = {"__key__": f"{number:06d}", "__origin__": origin}
    return named | {"image.png": image.data, "mask.npy.gz": mask.ids, "scene.json": scene}


class ClevrTex(Source):
    """ClevrTex, in its authors' splits."""

    name, aliases, picture_options = "clevrtex", ("clevrtex_full",), PICTURES_AND_MASKS
    field_kinds: ClassVar[Mapping[str, str]] = {"image": "image", "mask": "ids"}
    variant: ClassVar[str] = "clevrtex_full"
    count: ClassVar[int] = 50_000

    def downloads(self, split: str) -> Sequence[Download]:
        parts = [f"_part{n}" for n in range(1, 6)] if self.name == "clevrtex" else [""]
        return [
            Download(f"{_HOST}/{self.variant}{part}.tar.gz", provides=self.variant, keep=_KEEP)
            for part in parts
        ]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        parts = list(dict.fromkeys(map(raw.open, self.downloads(""))))
        found: dict[int, tuple[int, MaskReader, str]] = {}
        for files in parts:
            paths = files.list(self.variant)
            masks = raw.mask_reader(files, [path for path in paths if path.endswith("_flat.png")])
            matches = filter(None, (re.fullmatch(r"(.*_(\d{6}))\.png", path) for path in paths))
            found |= {int(match[2]): (int(match[2]), masks, match[1]) for match in matches}
        scenes = [found[number] for number in sorted(found)]
        raw.expect(len(scenes), self.count, str(raw.root / self.variant))
        tenth, fifth = int(0.1 * len(scenes)), int(0.2 * len(scenes))
        shares = {"test": scenes[:tenth], "val": scenes[tenth:fifth], "train": scenes[fifth:]}
        inputs = [files.stamp(self.variant) for files in parts]
        for split in splits:
            chosen = shares[split] if len(self.splits) > 1 else scenes
            yield Job.of(split, chosen.copy, _make, inputs, 500, kinds=self.field_kinds)


class ClevrTexCamo(ClevrTex):
    """ClevrTex with one material for everything in a scene."""

    name = variant = "clevrtex_camo"
    count = 20_000


class ClevrTexOutOfDistribution(ClevrTex):
    """ClevrTex's out-of-distribution test set."""

    name = variant = "clevrtex_outd"
    aliases, splits, count = ("clevrtex_ood",), ("test",), 10_000
