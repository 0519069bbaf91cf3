"""Keeps a video that an update brings in step with its split and with its sample's other fields."""

from collections.abc import Mapping

from ocl_data.errors import DataError
from ocl_data.shards.codecs import Blob, field_of_blob, parse_layout, video_codec
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.write.encoding import Encoded, encode_sample, in_order

SOURCE_FRAME = "source_frame"


def length_of(layout: str) -> int | None:
    shape = parse_layout(layout)[1] if layout else ()
    return shape[0] if shape else None


def _at_rate(new: Encoded, video: Blob, split: Manifest, listed: Blob | None) -> list[Blob]:
    """The video with the frames that `listed` or the split's `--fps` asks for, and a new list."""
    from ocl_data.convert.formats import frame_members  # These load FFmpeg.
    from ocl_data.video.table import PacketTable

    fps = split.source.get("options", {}).get("fps")
    if not fps or listed in new.blobs:
        return [frame_members.as_converted(video, [listed] if listed else [])]
    kept = frame_members.frames_at_rate(PacketTable.parse(video.setup).frames["time"], fps)
    if listed and len(kept) == length_of(video.layout) == length_of(listed.layout):
        return [video]  # It has only those frames, as a re-encoded copy does.
    numbers = {"__key__": new.key, f"{SOURCE_FRAME}.npy": kept}
    listing = encode_sample(numbers, split.base.frame_fields).blobs
    return [frame_members.only_frames(video, kept), *listing]


def with_split_settings(new: Encoded, split: Manifest, old_listing: Blob | None) -> Encoded:
    """Apply `convert videos --fps` to a new video file, and refuse one that lacks `--reencode`.

    `old_listing` is the `source_frame` that the sample keeps from the one that it replaces.
    """
    blobs = {field_of_blob(blob): blob for blob in new.blobs}
    if (video := blobs.get("video")) is None or not (video_codec(video.name) and video.setup):
        return new
    count, height, width = parse_layout(video.layout)[1][:3]
    short_side = split.source.get("options", {}).get("reencode")
    if short_side and min(height, width) > short_side:
        raise DataError(
            f"The video of {new.key!r} is {width}x{height}, but the split was converted with "
            f"--reencode {short_side}. Convert the new file with the same flags, and update with "
            "the files that `ocl-data get --out` gives of it. Nothing was changed."
        )
    made = _at_rate(new, video, split, blobs.get(SOURCE_FRAME, old_listing))
    blobs |= {field_of_blob(blob): blob for blob in made}
    kept = length_of(blobs["video"].layout)
    for field in split.base.frame_fields:
        if kept != count and field in blobs and length_of(blobs[field].layout) == count:
            raise DataError(
                f"{field!r} of {new.key!r} has all {count} frames of its video, of which this "
                f"split keeps {kept}. Give only those that are kept. Nothing was changed."
            )
    if SOURCE_FRAME in blobs and split.source.get("options", {}).get("fps"):
        require_in_step(new.key, {"video": kept}, {SOURCE_FRAME: blobs[SOURCE_FRAME].layout})
    return new._replace(blobs=in_order(blobs.values()))


def require_in_step(key: str, lengths: Mapping[str, int | None], others: Mapping[str, str]) -> None:
    """Refuse new fields whose `lengths` are not those of the `others`, given by their layouts."""
    for field, length in lengths.items():
        for other, layout in others.items():
            if length != length_of(layout):
                raise DataError(
                    f"The new {field!r} of {key!r} has {length} frames, but {other!r}, which goes "
                    f"with it frame by frame, has {length_of(layout)}. Give a new {other!r} that "
                    f"fits, or remove it with drop=[{other!r}]. Nothing was changed."
                )
