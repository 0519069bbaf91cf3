"""Physion (Bear et al., 2021), in the splits of SlotFormer and SlotDiffusion."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ocl_data.convert.files import Files
from ocl_data.convert.formats.tables import read_truths
from ocl_data.convert.own.video_survey import VideoPaths
from ocl_data.convert.published.published_videos import PublishedVideos, WithFields, find
from ocl_data.convert.source import Download, Job, Raw
from ocl_data.errors import DataError

_HOST = "https://physics-benchmarking-neurips2021-dataset.s3.amazonaws.com"
_CODE = "https://github.com/cogtoolslab/physics-benchmarking-neurips2021"
_TRAIN = Download(f"{_HOST}/PhysionTrainMP4s.tar.gz", provides="PhysionTrainMP4s")
_TEST = Download(f"{_HOST}/Physion.zip", provides="PhysionTestMP4s")
_LABELS = Download(f"{_CODE}/data/readout_labels.csv", by_hand=f"{_CODE} (in its folder data)")
_COUNTS = {"training": (15200, 798), "readout": (7601, 404), "test": (1200,)}
_SCENARIOS = ("Collide", "Contain", "Dominoes", "Drape", "Drop", "Link", "Roll", "Support")


def _listed(name: str) -> set[str]:
    rows = map(str.split, Path(__file__).with_name("physion_lists.txt").read_text().splitlines())
    return {f"{row[1]}_{int(number):04d}" for row in rows if row[0] == name for number in row[2:]}


def _trial(name: str) -> str:
    """Files, labels and lists spell a trial's name with or without these parts."""
    return re.sub(r"-redyellow|(_img)?(\.mp4)?$", "", name)


class Physion(PublishedVideos):
    """Physion's training videos, and its test videos with their outcomes."""

    name, raw_folder, subset = "physion", "physion", "training"
    field_kinds: ClassVar[Mapping[str, str]] = {
        "video": "image",
        "scenario": "label",
        "label": "label",
    }

    def downloads(self, split: str) -> Sequence[Download]:
        if split == "test":
            return [_TEST]
        return [_TRAIN, _LABELS] if self.subset == "readout" else [_TRAIN]

    def _job(self, raw: Raw, split: str) -> Job:
        subset = "test" if split == "test" else self.subset
        folder = "/mp4s-redyellow" if subset == "test" else f"_{subset}_MP4s"
        pattern = rf"(?P<scenario>{'|'.join(_SCENARIOS)}){folder}/(?P<name>[^/]+)_img\.mp4"
        files, top, found = find(raw, self.downloads(split)[0], pattern)
        if subset != "test":
            val = _listed(f"{subset}_val")
            found = [match for match in found if (match["name"] in val) == (split == "val")]
        raw.expect(
            len(found), _COUNTS[subset][split == "val"], f"{self.name} {split} in {files.root}"
        )
        holder, table = Files(raw.root), f"{top}labels.csv"
        if subset == "readout":
            table = str(raw.path(_LABELS).relative_to(raw.root))
        else:
            holder, table = (files, table) if files.exists(table) else (holder, "labels.csv")
        labels = None
        if subset != "training":
            labels = read_truths(holder, table, "ground truth outcome", _trial)
        records, bad = [], _listed("bad_stimuli")
        for match in found:
            trial = _trial(match["name"])
            fields = {"scenario": _SCENARIOS.index(match["scenario"])}
            if labels is not None:
                if trial not in labels:
                    raise DataError(f"{holder.where(table)} has no row for {trial}. Restore it.")
                fields["label"] = int(labels[trial])
            fields |= {"bad_stimulus": trial in bad} if subset == "test" else {}
            records.append((VideoPaths(f"{subset}_{trial}", match[0], ()), fields))
        inputs = [files.stamp(top.rstrip("/")), labels and holder.stamp(table)]
        make = WithFields(self._reader(raw, files))
        names = {"scenario": {str(number): name for number, name in enumerate(_SCENARIOS)}}
        return Job.of(
            split, records.copy, make, inputs, 500, ("video",), labels=names, kinds=self.field_kinds
        )


class PhysionReadout(Physion):
    """Physion's readout videos, with their outcomes. Their table must be fetched by hand."""

    name, subset, splits, also = "physion_readout", "readout", ("train", "val"), ("physion",)
