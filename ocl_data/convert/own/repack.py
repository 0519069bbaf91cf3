"""Tars that other programs wrote, packed anew with an index and addressable frames."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ocl_data.convert.source import Job, OwnSource, Raw, option
from ocl_data.errors import ConfigError, suggest
from ocl_data.shards import codecs, manifest, tars
from ocl_data.shards.codecs.npy import VIDEO_RANK
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.locations import Finder
from ocl_data.shards.read.stream_selection import StreamSelection
from ocl_data.shards.write import scan
from ocl_data.shards.write.encoding import Encoded
from ocl_data.storage import urls

log = logging.getLogger(__name__)


def _repack(videos: Sequence[str] | None, sample: Encoded) -> Encoded:
    blobs = []
    for blob in sample.blobs:
        codec, shape = codecs.codec_of(blob.name), codecs.parse_layout(blob.layout)[1]
        if (video := codecs.video_codec(blob.name)) and video.field in (videos or ()):
            codec = video
        framed = len(shape) >= VIDEO_RANK if videos is None else codec.field in videos
        if framed and codec.has_frames and not blob.layout.startswith("|O"):
            try:
                blob = codec.store(bytes(blob.data[:]), framed=True)
                if codec is video:
                    from ocl_data.convert.formats.frame_members import (
                        as_converted,  # It loads FFmpeg.
                    )

                    blob = as_converted(blob, sample.blobs)
            except Exception as error:
                raise codec.undecodable(sample.origin, error) from error
        blobs.append(blob)
    return sample._replace(blobs=blobs)


def _merged(tables: Iterable[Mapping[str, Any]], what: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name, value in (entry for table in tables for entry in table.items()):
        if merged.setdefault(name, value) != value:
            raise ConfigError(
                f"The splits of --raw differ in the {what} of {name!r}. Convert each by itself."
            )
    return merged


@dataclass(frozen=True)
class Repack(OwnSource):
    """Any WebDataset tars, named by --raw, as indexed shards whose frames can be read singly."""

    name, raw_may_be_url = "webdataset", True
    example = "--raw 'old/movi-{000000..000304}.tar' --out outputs/mine/train"

    fields: str | None = option(None, "Keep only these.")
    frame_fields: str | None = option(None, "The videos. Default: arrays of four or more axes.")

    def _tars(self, raw: Raw) -> list[str]:
        if raw.given is None:
            raise ConfigError("`convert webdataset` needs --raw: a folder, tar, pattern or glob.")
        return [str(url) for url in Finder(raw.store, manifests=False).find(raw.given)]

    def streams(self, raw: Raw, split: str) -> Sequence[str]:
        return self._tars(raw)

    def _records(self, raw: Raw, files: Sequence[str]) -> Iterator[Encoded]:
        fields, seen = self.fields.split(",") if self.fields else None, Counter[str]()
        unmatched, present = set(fields or ()), set[str]()
        chooser = StreamSelection(fields, provisional=True)
        for url in files:
            for key, entries in tars.walk(raw.store, url, Limits()):
                groups, origin = tars.group_frames(entries), f"{urls.name(url)}, sample {key}"
                selection = chooser.of(groups, urls.name(url), key)
                if not (kept := selection.codecs):
                    raise ConfigError(f"{origin} has {list(groups)} and none of --fields.")
                if unmatched:
                    unmatched.intersection_update(selection.unmatched)
                    present.update(codecs.codec_of(name).field for name in groups)
                seen[key] += 1
                if seen[key] > 1:
                    log.warning("%s repeats a key, and becomes %s~%d.", origin, key, seen[key])
                    key = f"{key}~{seen[key]}"
                blobs = [scan.blob_of(name, groups[name]) for name in sorted(kept)]
                yield Encoded(key, blobs, origin)
        if unmatched:
            raise ConfigError(
                f"--fields names {min(unmatched)!r}, which no sample has. The tars hold "
                f"{sorted(present)}.{suggest(min(unmatched), present)}"
            )

    def _manifests(self, raw: Raw, files: Sequence[str]) -> Iterator[manifest.Manifest]:
        for folder in sorted(set(map(urls.parent, files))):
            if (found := manifest.load(raw.store, folder, hidden_is_absent=True)) is None:
                continue
            if [shard.path for shard in found.base.shards] != found.names:
                raise ConfigError(
                    f"{urls.redact(folder)} has updates. Run `ocl-data compact` first."
                )
            if found.columns and not self.fields:
                raise ConfigError(
                    f"{urls.redact(folder)} has the columns {list(found.columns)}, which are not "
                    f"repacked. To go on without them, pass --fields {','.join(found.base.fields)}."
                )
            yield found

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files = self._tars(raw)
        found = list(self._manifests(raw, files))
        kept = {name for one in found for name in one.base.frame_fields}
        kinds = _merged((one.base.kinds for one in found), "kind")
        labels = _merged((one.source.get("labels", {}) for one in found), "class names")
        if self.fields:
            asked = {name.partition(".")[0] for name in self.fields.split(",")}
            if "source_frame" in kept - asked and "video" in asked:
                raise ConfigError(
                    "`source_frame` says which frames of `video` were kept by --fps, and without "
                    "it they would all come back. Add it to --fields."
                )
            kept &= asked
        videos = self.frame_fields.split(",") if self.frame_fields else sorted(kept) or None
        inputs = [(urls.name(url), *raw.store.stat(url)) for url in files]
        records = functools.partial(self._records, raw, files)
        make = functools.partial(_repack, videos)
        # Videos make for large samples, so the first one sets how many go into a shard.
        first = next(records(), None)
        size = sum(len(blob.data) for blob in first.blobs) if first else 0
        per_shard = min(max(int(1e8 / max(size, 1)), 1), 10_000)
        yield Job.of(
            "", records, make, inputs, per_shard, tuple(videos or ()), labels=labels, kinds=kinds
        )
