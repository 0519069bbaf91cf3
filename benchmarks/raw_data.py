"""Raw COCO, CLEVR and MOVi files in their published formats, made from photographs."""

import gzip
import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from PIL import Image

from benchmarks.data import clevr_samples, coco_samples, movi_samples
from benchmarks.measure import apart
from ocl_data.convert.formats.tfrecord import masked_crc

KINDS = ("instances", "stuff", "captions")


def once(folder: Path, build: Callable[[Path], None]) -> Path:
    if not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        apart(lambda: build(folder))
        (folder / "built").touch()
    return folder


def _repeat_json(coco: Path, folder: Path, kind: str, count: int) -> list[dict[str, Any]]:
    """Write `count` images of val2017 over and over under new ids, and return their entries."""
    file = json.loads((coco / f"annotations/{kind}_val2017.json").read_bytes())
    by_image = defaultdict(list)
    for entry in file["annotations"]:
        by_image[entry["image_id"]].append(entry)
    originals = sorted(file["images"], key=lambda image: image["id"])[:100]
    pairs, ids = list(zip(range(count), itertools.cycle(originals))), itertools.count()
    file["images"] = [image | {"id": number} for number, image in pairs]
    file["annotations"] = [
        entry | {"id": next(ids), "image_id": number}
        for number, image in pairs
        for entry in by_image[image["id"]]
    ]
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / f"annotations/{kind}_train2017.json").write_text(
        json.dumps(file, separators=(",", ":"))
    )
    return originals


def build_coco(coco: Path, folder: Path, count: int) -> None:
    (folder / "train2017").mkdir()
    for kind in KINDS:
        for image in _repeat_json(coco, folder, kind, count):
            shutil.copyfile(
                coco / "val2017" / image["file_name"], folder / "train2017" / image["file_name"]
            )


def build_full_json(coco: Path, folder: Path, count: int) -> None:
    """Real annotations. The images are blank, which saves 20 GB of disk and changes no mask."""
    (folder / "train2017").mkdir()
    for image in _repeat_json(coco, folder, "instances", count):
        Image.new("L", (image["width"], image["height"])).save(
            folder / "train2017" / image["file_name"]
        )


def example_class() -> Any:
    """`tf.train.Example`, as far as the wire format goes."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages: dict[str, list[tuple[str, Any, bool]]] = {
        "Bytes": [("value", "TYPE_BYTES", True)],
        "Floats": [("value", "TYPE_FLOAT", True)],
        "Ints": [("value", "TYPE_INT64", True)],
        "Feature": [
            ("bytes", "Bytes", False),
            ("floats", "Floats", False),
            ("ints", "Ints", False),
        ],
        "Entry": [("key", "TYPE_STRING", False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            typed = {"type": kind} if kind.startswith("TYPE_") else {"type_name": kind}
            message.field.add(name=field, number=number, label=3 if repeated else 1, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _record(features: dict[str, tuple[str, Any]]) -> bytes:
    example = example_class()()
    for name, (kind, values) in features.items():
        getattr(example.features.feature.add(key=name).value, kind).value.extend(values)
    payload: bytes = example.SerializeToString()
    length = len(payload).to_bytes(8, "little")
    return length + masked_crc(length) + payload + masked_crc(payload)


def build_clevr(coco: Path, folder: Path, count: int) -> None:
    singles = [bytes([value]) for value in range(256)]
    records = [
        _record(
            {
                name: ("bytes", map(singles.__getitem__, a.tobytes()))
                if a.dtype == np.uint8
                else ("floats", a.ravel().tolist())
                for name, a in sample.items()
            }
        )
        for sample in clevr_samples(coco_samples(coco)[:20])
    ]
    with gzip.open(folder / "clevr_with_masks_train.tfrecords", "wb", 4) as file:
        file.writelines(itertools.islice(itertools.cycle(records), count))


def _movi_videos(coco: Path) -> Iterator[dict[str, Any]]:
    """MOVi's seven videos. The 16-bit ones have a photograph in the high byte and noise below."""
    rng = np.random.default_rng(0)
    for sample in movi_samples(coco_samples(coco)[:8]):
        deep = [
            sample["video"].astype(np.uint16) << 8
            | rng.integers(0, 256, (24, 128, 128, 3), np.uint16)
            for _ in range(2)
        ]
        flows = {"forward_flow": deep[0][..., :2], "backward_flow": deep[1][..., :2]}
        yield (
            sample
            | flows
            | {"depth": deep[0][..., 2:], "normal": deep[0], "object_coordinates": deep[1]}
        )


def build_movi(coco: Path, folder: Path, count: int) -> None:
    videos, definitions = list(_movi_videos(coco)), {}
    for name, video in videos[0].items():
        shape = {"dtype": video.dtype.name, "shape": video.shape}
        definitions[name] = {
            "type": "Tensor" if name.endswith("flow") else "Video",
            "content": shape,
        }
    records = [
        _record(
            {
                name: ("ints", video.ravel().tolist())
                if name.endswith("flow")
                else (
                    "bytes",
                    [
                        cv2.imencode(".png", frame, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1].tobytes()
                        for frame in video
                    ],
                )
                for name, video in sample.items()
            }
        )
        for sample in videos
    ]
    files = max(count // len(records), 1)
    for number in range(files):
        (folder / f"movi_c-train.tfrecord-{number:05d}-of-{files:05d}").write_bytes(
            b"".join(records)
        )
    info = {"name": "movi_c", "splits": [{"name": "train", "shardLengths": [len(records)] * files}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(
        json.dumps({"type": "FeaturesDict", "content": definitions})
    )
