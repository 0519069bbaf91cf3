import io
import json

import cloudpickle
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from ocl_data import open_shards, update
from ocl_data import transforms as T
from ocl_data.convert.formats.text import read_list, read_xml
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError
from tests.support.data import (
    assert_same,
    convert,
    foreign_numbered,
    make_tar,
    npy,
    picture,
    snapshot,
    write,
)

SQUARE = np.zeros((12, 16), np.uint8)
SQUARE[2:6, 3:9] = 1
RUNS = [3 * 12 + 2, *[4, 8] * 5, 4, 6 + 7 * 12]
SEGMENTATIONS = {
    "polygon": ([[3, 2, 9, 2, 9, 6, 3, 6]], SQUARE),
    "short parts": ([[], [1, 1], [0, 0, 5, 5], [3, 2, 9, 2, 9, 6, 3, 6]], SQUARE),
    "runs": ({"size": [12, 16], "counts": RUNS}, SQUARE),
    "text": (
        {
            "size": [12, 16],
            "counts": coco_mask.encode(np.asfortranarray(SQUARE))["counts"].decode(),
        },
        SQUARE,
    ),
}


def export(tmp_path, images, annotations, files, encoding="utf-8", ok=True):
    text = json.dumps({"images": images, "annotations": annotations}, indent=1, ensure_ascii=False)
    write(tmp_path, {"a.json": text.replace("\n", "\r\n").encode(encoding)})
    given = {"annotations": tmp_path / "a.json", "images": write(tmp_path / "images", files)}
    return convert("coco-json", ok, **given, out=tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_an_untidy_export(tmp_path, encoding):
    files = {
        "v1.2 ä.JPG": picture(mode="L"),
        "sub/cmyk.jpeg": picture(mode="CMYK"),
        "sub/really png.jpg": picture(format="PNG"),
        "old.bmp": picture(format="BMP"),
    }
    ids = [0, 300, "a.b", 7]
    images = [
        {
            "id": n,
            "file_name": name.replace("/", "\\").replace("ä", "a\u0308"),
            "height": 12.0,
            "width": 16,
        }
        for n, name in zip(ids, files, strict=True)
    ]
    annotations = [
        {"image_id": 0, "category_id": 0, "segmentation": s} for s, _ in SEGMENTATIONS.values()
    ]
    annotations.append(
        {
            "image_id": "300",
            "category_id": 1203,
            "segmentation": [[1, 2, 4, 2, 4, 6]],
            "iscrowd": 1.0,
        }
    )
    export(tmp_path, images, annotations, files | {".DS_Store": b"", "._old.bmp": b""}, encoding)
    samples = list(open_shards(tmp_path / "out"))
    assert [sample["__key__"] for sample in samples] == ["0", "300", "a%2Eb", "7"]
    for sample, data in zip(samples, files.values(), strict=True):
        assert_same(sample["image"], np.array(Image.open(io.BytesIO(data)).convert("RGB")))
    assert_same(
        samples[0]["instance_mask"][..., 0], np.stack([m for _, m in SEGMENTATIONS.values()])
    )
    assert (
        samples[0]["instance_bbox"][0].tolist() == [3, 2, 6, 4]
        and samples[0]["instance_area"][0] == 24
    )
    assert (
        samples[1]["instance_category"].tolist() == [1203] and samples[1]["instance_iscrowd"].all()
    )


@pytest.mark.parametrize(
    ("image", "annotation", "message"),
    [
        (
            {"height": 16, "width": 12},
            {},
            "a.jpg is 16x12, but its annotation is 12x16. It may carry an EXIF",
        ),
        ({"file_name": "../a.json"}, {}, "points outside"),
        ({"id": None}, {}, "$.images[0].id"),
        ({}, {"image_id": 2}, "annotation 0 is of the image 2"),
        ({}, {"segmentation": {"size": [12, 16], "counts": [5]}}, "runs cover 5 pixels"),
        ({}, {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "x, y pairs"),
    ],
)
def test_what_cannot_be_converted_is_named(tmp_path, image, annotation, message):
    images = [{"id": 1, "file_name": "a.jpg"} | image]
    annotations = [
        {"image_id": 1, "category_id": 1, "segmentation": [[1, 2, 4, 2, 4, 6]]} | annotation
    ]
    assert message in export(tmp_path, images, annotations, {"a.jpg": picture()}, ok=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lists_and_xml_however_they_are_saved(encoding, newline):
    assert read_list(f"{newline}a {newline}{newline}b".encode(encoding), "x") == ["a", "b"]
    xml = f'{newline}<?xml version="1.0" encoding="utf-8"?>{newline}<a>ä</a>'
    assert read_xml(xml.encode(encoding), "x").text == "ä"
    with pytest.raises(DataError, match=r"x, line 2.*UTF-8"):
        read_list("a\näb".encode("latin-1"), "x")


def test_files_paired_by_stem(tmp_path):
    mask = io.BytesIO()
    Image.fromarray(SQUARE * 2).convert("P").save(mask, "PNG")
    files = {"README.txt": b"", "image/.DS_Store": b"", "image/._a.1.jpg": b""}
    for stem in ("a.1", "deep/b"):
        files |= {
            f"image/{stem}.jpg": picture(),
            f"mask/{stem}.png": mask.getvalue(),
            f"caption/{stem}.txt": "ä".encode("utf-16"),
        }
    options = {"raw": write(tmp_path / "raw", files), "out": tmp_path / "out", "masks": "mask"}
    assert "(documents): README.txt" in convert("folder", **options)
    first, second = open_shards(tmp_path / "out")
    assert (first["__key__"], second["__key__"], first["caption"]) == ("a%2E1", "deep%2Fb", "ä")
    assert_same(first["mask"], 2 * SQUARE[..., None])
    (tmp_path / "raw/mask/a.1.png").unlink()
    assert "has no partner for the field 'mask'" in convert("folder", False, **options)
    assert "--out lies among" in convert("folder", False, **options | {"out": tmp_path / "raw/out"})


def test_a_float_tiff_keeps_its_values_and_a_url_is_no_raw_folder(tmp_path):
    (tmp_path / "raw/depth").mkdir(parents=True)
    Image.fromarray(np.float32([[0.25, 999]])).save(tmp_path / "raw/depth/a.tif")
    convert("folder", raw=tmp_path / "raw", out=tmp_path / "out")
    assert open_shards(tmp_path / "out")[0]["depth"].tolist() == [[[0.25], [999]]]
    assert "--mirror" in convert("movi_c", False, raw="memory://copy")


def test_class_folders_with_seeded_ratios(tmp_path):
    raw = write(
        tmp_path / "raw",
        {f"{kind}/{kind}{n}.jpg": picture() for kind in ("dog", "cat") for n in "abcdefghij"},
    )

    def splits(seed):
        convert(
            "folder", raw=raw, out=tmp_path / "out", ratios="train=0.7,val=0.2,test=0.1", seed=seed
        )
        return [
            open_shards(tmp_path / "out" / name).metadata("label")
            for name in ("train", "val", "test")
        ]

    found = splits(0)
    assert list(map(len, found)) == [14, 4, 2] and splits(1) != found == splits(0)
    assert all(s["label"] == s["__key__"].startswith("dog") for split in found for s in split)
    assert open_shards(tmp_path / "out/val").labels == {"label": ["cat", "dog"]}


def test_oclfs_names_and_a_changed_file(tmp_path):
    files = {f"my_mask_{n:07d}.npy": npy(np.array(n)) for n in (3, 100, 8)}
    raw = write(tmp_path / "raw", files | {f"image_{n:07d}.jpg": picture() for n in (3, 100, 8)})
    for last in (100, 5):
        write(raw, {"my_mask_0000100.npy": npy(np.array(last))})
        convert("folder", raw=raw, out=tmp_path / "out")
        found = {sample["__key__"]: sample["my_mask"] for sample in open_shards(tmp_path / "out")}
        assert found == {"0000003": 3, "0000008": 8, "0000100": last}


def test_repacking_makes_oclfs_videos_addressable(shared, tmp_path):
    theirs = shared / "oclf-shards/movi_c/train"
    convert("webdataset", raw=f"{theirs}/shard-{{000000..000000}}.tar", out=tmp_path)
    assert_same(list(open_shards(tmp_path)), list(open_shards(theirs)))
    made = WebdatasetDataModule(
        tmp_path, train_transforms=[T.SampleSlices(9, ["video"])], batch_size=1
    )
    assert len(made.train_dataloader()) == 54


def test_repacking_compressed_tars_with_a_repeated_key(tmp_path):
    for name in "ab":
        foreign_numbered(tmp_path / f"raw/{name}.tgz", [1], "w:gz")
    convert("webdataset", raw=tmp_path / "raw", out=tmp_path / "out", fields="label")
    assert list(open_shards(tmp_path / "out")) == [
        {"__key__": key, "label": 1} for key in ("1", "1~2")
    ]


def test_repacking_records_its_frame_fields_for_later_updates(tmp_path):
    video = np.zeros((4, 2), np.uint8)
    make_tar(tmp_path / "raw/a.tar", {"1.video.npy": npy(video)})
    convert("webdataset", raw=tmp_path / "raw", out=tmp_path / "out", frame_fields="video")
    update(tmp_path / "out", [{"__key__": "2", "video": video}])
    steps = [T.SampleSlices(-1, ["video"])]
    made = WebdatasetDataModule(tmp_path / "out", train_transforms=steps, batch_size=1)
    assert made.train_dataloader().planned and len(made.train_dataloader()) == 8


def test_repacking_sends_workers_no_shard_that_is_too_large_to_hold(tmp_path, monkeypatch):
    sizes = [1, 1, 1, 1, 1, *[50_000] * 7, 1, 1]
    make_tar(tmp_path / "raw/a.tar", {f"{n:02d}.bin": bytes(size) for n, size in enumerate(sizes)})
    options = {"raw": tmp_path / "raw", "samples_per_shard": 4}
    convert("webdataset", **options, out=tmp_path / "alone")
    sent, dumps = [], cloudpickle.dumps
    monkeypatch.setattr(cloudpickle, "dumps", lambda task: sent.append(dumps(task)) or sent[-1])
    monkeypatch.setattr("ocl_data.convert.runner._MAX_HELD", 60_000)
    convert("webdataset", **options, out=tmp_path / "pool", workers=2)
    assert len(sent) == 2 and max(map(len, sent)) < 60_000
    assert snapshot(tmp_path / "pool") == snapshot(tmp_path / "alone")
