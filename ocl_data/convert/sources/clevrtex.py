"""ClevrTex (Karazija, Laina and Rupprecht, 2021)."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from ocl_data.convert import pictures
from ocl_data.convert.files import Files
from ocl_data.convert.source import Download, Job, Raw, Source
from ocl_data.convert.text import as_utf8_json
from ocl_data.types import Sample

_HOST = "https://thor.robots.ox.ac.uk/datasets/clevrtex"
_KEEP = ("*[0-9].json", "*_flat.png", "*_" + "[0-9]" * 6 + ".png")  # Not the other render passes.


def _make(record: tuple[int, Files, str]) -> Sample:
    number, files, stem = record
    image = files.read(f"{stem}.png")
    mask = files.parse(f"{stem}_flat.png", pictures.read_ids)
    pictures.check_size(image, mask.shape[0], mask.shape[1], files.where(f"{stem}.png"))
    scene = files.parse(f"{stem}.json", as_utf8_json)
    named = {"__key__": f"{number:06d}", "__origin__": f"{stem}.png"}
    return named | {"image.png": image, "mask.npy.gz": mask, "scene.json": scene}


class ClevrTex(Source):
    """ClevrTex, in its authors' splits."""

    name, aliases = "clevrtex", ("clevrtex_full",)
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
        found = {
            int(match[2]): (int(match[2]), files, match[1])
            for files in parts
            for path in files.list(self.variant)
            if (match := re.fullmatch(r"(.*_(\d{6}))\.png", path))
        }
        scenes = [found[number] for number in sorted(found)]
        raw.expect(len(scenes), self.count, str(raw.root / self.variant))
        tenth, fifth = int(0.1 * len(scenes)), int(0.2 * len(scenes))
        shares = {"test": scenes[:tenth], "val": scenes[tenth:fifth], "train": scenes[fifth:]}
        inputs = [files.stamp(self.variant) for files in parts]
        for split in splits:
            chosen = shares[split] if len(self.splits) > 1 else scenes
            yield Job.of(split, chosen.copy, _make, inputs, samples_per_shard=500)


class ClevrTexCamo(ClevrTex):
    """ClevrTex with one material for everything in a scene."""

    name = variant = "clevrtex_camo"
    count = 20_000


class ClevrTexOutOfDistribution(ClevrTex):
    """ClevrTex's out-of-distribution test set."""

    name = variant = "clevrtex_outd"
    aliases, splits, count = ("clevrtex_ood",), ("test",), 10_000
