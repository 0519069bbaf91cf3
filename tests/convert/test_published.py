"""Every published dataset, from a loopback mirror to a first batch of its config and recipe."""

import json
import shutil
import tarfile
import zipfile
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from PIL import Image

from ocl_data import from_config, open_shards
from ocl_data.convert import registry
from ocl_data.convert.files import Files
from ocl_data.convert.published.voc import Voc2012Segmentation
from ocl_data.convert.raw import Raw
from tests.support.data import assert_described, convert
from tests.support.server import Server


def pack(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, source in members.items():
                (archive.writestr if isinstance(source, str) else lambda n, s: archive.write(s, n))(
                    name, source
                )
        return
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz", dereference=True) as tar:
        for name, source in members.items():
            tar.add(source, name)


def archives(shared):
    """The content of each official archive, by its name."""

    def under(root, pattern="**/*", old="", new=""):
        files = (path for path in (shared / root).glob(pattern) if path.is_file())
        return {str(path.relative_to(shared / root)).replace(old, new): path for path in files}

    listed = next(w for w in registry.find("coco2014_20k")[0]()._keep(map(FakeImage, range(999))))
    first = min(under("coco", "val2017/*").values())
    names = {
        listed.id: f"COCO_train2014_{listed.id:012d}.jpg",
        1: "COCO_train2014_000000000001.jpg",
    }
    old = json.dumps({"images": [{"id": n, "file_name": name} for n, name in names.items()]})
    scenes = sorted(under("clevrtex", "clevrtex_full/*/*").items())
    voc = {year: under("voc", f"VOCdevkit/VOC{year}/**/*") for year in (2007, 2012)}
    return {
        **{
            f"{name}2017.zip": under("coco", "val2017/*", "val", name)
            for name in ("val", "test", "unlabeled")
        },
        "train2017.zip": under("coco", "train2017/*"),
        "annotations_trainval2017.zip": under("coco", "annotations/[ic]*"),
        "stuff_annotations_trainval2017.zip": under("coco", "annotations/stuff*"),
        "image_info_test2017.zip": {
            "annotations/image_info_test2017.json": json.dumps(
                {"images": [{"id": 1, "file_name": first.name}]}
            )
        },
        "stuffthingmaps_trainval2017.zip": under("coco/stuffthingmaps"),
        "train2014.zip": {f"train2014/{name}": first for name in names.values()},
        "annotations_trainval2014.zip": {"annotations/instances_train2014.json": old},
        "VOCtrainval_06-Nov-2007.tar": voc[2007],
        "VOCtest_06-Nov-2007.tar": voc[2007],
        "VOCtrainval_11-May-2012.tar": voc[2012],
        "VOC2012test.tar": voc[2012],
        "benchmark.tgz": under("voc", "benchmark_RELEASE/**/*"),
        **{f"{folder.name}.zip": under(folder) for folder in shared.glob("clevrer/*_*")},
        **{
            f"clevrtex_full_part{n + 1}.tar.gz": {
                k: v for k, v in scenes if int(k.split("_")[3][:6]) // 2 == n
            }
            for n in range(5)
        },
        "clevrtex_outd.tar.gz": under("clevrtex", "clevrtex_outd/*/*"),
        "clevrtex_camo.tar.gz": under("clevrtex", "clevrtex_camo/*/*"),
        "DAVIS-2017-trainval-480p.zip": under("davis", "DAVIS/**/*"),
        "DAVIS-2017-Unsupervised-trainval-480p.zip": under(
            "davis", "DAVIS/**/*", "Annotations", "Annotations_unsupervised"
        ),
    }


class FakeImage:
    def __init__(self, number):
        self.id = number


@pytest.fixture(scope="module")
def mirror(shared, tmp_path_factory):
    root, contents = tmp_path_factory.mktemp("mirror"), archives(shared)
    for source in registry.all_sources().values():
        for file in {file for split in source.splits for file in source().downloads(split)}:
            if file.name in contents and not (path := root / urlsplit(file.url).path[1:]).exists():
                pack(path, contents[file.name])
    (root / "multi-object-datasets").symlink_to(shared / "tfrecords/multi-object-datasets")
    (root / "kubric-public/tfds").mkdir(parents=True)
    for level in "abcdef":  # The small copies stand in for the levels that have no other.
        real = (
            "kubric-public/tfds/movi_c/128x128"
            if level == "c"
            else f"small-movi/tfds-4.5.2/movi_{level}/16x16"
        )
        (root / f"kubric-public/tfds/movi_{level}").mkdir()
        (root / f"kubric-public/tfds/movi_{level}/128x128").symlink_to(shared / "tfrecords" / real)
    server = Server(root)
    yield server
    server.stop()


SPRITES = ["multi_dsprites", "multi_dsprites_binarized", "multi_dsprites_colored_on_grayscale"]
# Dataset: its recipe, the split to load, and whether that has masks.
PUBLISHED = {
    "coco": ("basic_coco", "val", True),
    "coco_nocrowd": ("basic_coco", "val", True),
    "coco2014_20k": ("basic_coco", "val", True),
    "voc2007": ("basic_voc", "test", True),
    "voc2012_trainaug": ("basic_voc", "val", True),
    "voc2012": ("basic_image", "train", False),
    "voc2012_trainval": ("basic_image", "val", False),
    "clevr": ("slot_attention_clevr", "val", True),
    "cater_image": ("slot_attention_cater", "test", True),
    **dict.fromkeys(SPRITES, ("slot_attention_multi_dsprites", "val", True)),
    "objects_room": ("slot_attention_objects_room", "val", True),
    "tetrominoes": ("slot_attention_tetrominoes", "val", True),
    "movi_c": ("basic", "val", True),
    **{f"movi_{level}_image": ("dinosaur_movi", "train", False) for level in "abdef"},
    "clevrer": ("basic_clevrer", "test", False),
    "clevrtex": ("slot_attention_clevrtex", "val", True),
    "clevrtex_outd": ("slot_attention_clevrtex", "test", True),
    "clevrtex_camo": ("slot_attention_clevrtex", "train", False),
    "davis": ("basic_davis", "val", True),
    "davis_unsupervised": ("basic_davis", "train", False),
}


def assert_first_batch(name, recipe, split, masks):
    for chosen in ("null", recipe):
        made = from_config(
            f"dataset={name}", f"recipe={chosen}", "dataset.batch_size=1", "dataset.num_workers=0"
        )
        loader = getattr(made, f"{split}_dataloader")()
        batch = next(iter(loader))
        assert loader.planned
    assert batch["image"].dtype == torch.float32 and batch["image"].std() > 0
    if masks:
        assert batch["mask"].shape[-2:] == batch["image"].shape[-2:]
        assert batch["mask"].shape[:-3] == batch["image"].shape[:-3] and batch["mask"].max() <= 1


@pytest.mark.parametrize("name", PUBLISHED)
def test_from_a_mirror_to_a_first_batch(mirror, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "prefix"))
    convert(name, mirror=mirror.url, partial=True)
    assert_first_batch(name, *PUBLISHED[name])
    for path in tmp_path.glob("prefix/*/*/ocl-manifest.json"):
        base, stated = json.loads(path.read_text())["base"], registry.find(name)[0].field_kinds
        assert base["kinds"] == {f: kind for f, kind in stated.items() if f in base["fields"]}
    assert (tmp_path / "data").exists() != name.startswith("movi")
    shutil.rmtree(tmp_path)


def test_only_what_the_splits_need_is_fetched_and_a_dry_run_fetches_nothing(mirror, tmp_path):
    options = {"mirror": mirror.url, "partial": True, "raw": tmp_path / "raw", "out": tmp_path}
    mirror.requests.clear()
    listed = convert("coco", **options, splits="test,unlabeled", dry_run=True)
    assert f"fetch {mirror.url}/zips/test2017.zip (6.6 GB)" in listed and "train" not in listed
    assert (
        f"write {tmp_path}/coco2017/test" in listed
        and not mirror.requests
        and not any(tmp_path.iterdir())
    )
    convert("coco", **options, splits="test,unlabeled")
    assert sorted(p.name for p in (tmp_path / "raw").iterdir()) == [
        "image_info_test2017.zip",
        "test2017.zip",
        "unlabeled2017.zip",
    ]
    assert open_shards(tmp_path / "coco2017/unlabeled").fields == ["image"]
    convert("coco2014_20k", **options)
    assert len(open_shards(tmp_path / "coco2014/20k")) == 1


def test_voc_matches_oclf(shared, tmp_path):
    for name in ("voc2007", "voc2012"):
        convert(name, raw=shared / "voc", out=tmp_path, partial=True)
    for folder, expected in json.loads((shared / "voc/expected.json").read_text()).items():
        shards = open_shards(tmp_path / folder)
        assert len(shards) == len(expected["samples"])
        for fields in expected["samples"].values():
            sample = shards.by_key(fields["image-filename"]["value"].removesuffix(".jpg"))
            assert set(sample) == {"__key__", *fields}
            assert list(sample["image"].shape) == fields.pop("image")["shape"]
            for name, entry in fields.items():
                assert_described(sample[name], entry, f"{folder} {name}")
    fields, differences = ["image", "image-filename", "objects.bbox"], []
    for theirs in open_shards(shared / "oclf-shards/voc2012/val", fields=fields):
        ours = open_shards(tmp_path / "voc2012/val", fields=fields).by_key(
            theirs["image-filename"][:-4]
        )
        differences.append(np.abs(ours["image"].astype(int) - theirs["image"]).ravel())
        assert ours["objects.bbox"].tolist() == theirs["objects.bbox"].tolist()
    difference = np.concatenate(differences)  # OCLF stored TensorFlow's decoding of the JPEG.
    assert difference.mean() <= 1.7 and difference.max() <= 20


def test_trainaug_on_the_official_lists(shared, tmp_path):
    for name in ("train", "val"):
        for source, folder in (
            ("VOC2012_Segmentation", "VOCdevkit/VOC2012/ImageSets/Segmentation"),
            ("SBD", "benchmark_RELEASE/dataset"),
        ):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(
                shared / f"voc/official-lists/{source}_{name}.txt",
                tmp_path / folder / f"{name}.txt",
            )
    found = Voc2012Segmentation()._records(
        Raw(tmp_path), Files(tmp_path), Files(tmp_path), "trainaug"
    )
    val = (shared / "voc/official-lists/VOC2012_Segmentation_val.txt").read_text().split()
    assert len(dict(found)) == 10582 and not dict(found).keys() & set(val)


@pytest.mark.parametrize(("year", "person"), [(2019, 1), (2021, 26)])
def test_ytvis_from_files_fetched_by_hand(shared, tmp_path, monkeypatch, year, person):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    message = convert(f"ytvis{year}", False, raw=tmp_path / "raw")
    assert "login" in message and "train.zip" in message and str(tmp_path / "raw") in message
    convert(f"ytvis{year}", raw=shared / f"ytvis/{year}", partial=True)
    [sample] = shards = open_shards(tmp_path / f"ytvis{year}/train")
    assert (
        sample["instance_category"][0] == person
        and shards.labels["instance_category"][str(person)] == "person"
    )
    ids = np.stack(
        [Image.open(path) for path in sorted(shared.glob("davis/DAVIS/Annotations/480p/tennis/*"))]
    )
    assert (sample["segmentations"][:, 0, ..., 0] == (ids == 1)).all() and not sample[
        "segmentations"
    ][0, 1].any()
    assert_first_batch(f"ytvis{year}", "basic_ytvis", "val", True)


def test_davis_clevrtex_and_clevrer_keep_their_files_and_ids(shared, tmp_path):
    for name in ("davis", "clevrtex", "clevrer"):
        convert(name, raw=shared / name, out=tmp_path, partial=True)
    tennis = open_shards(tmp_path / "davis/train").by_key("tennis")
    assert np.unique(tennis["segmentations"]).tolist() == [0, 1, 2, 255]
    assert (
        tennis["video"][1] == Image.open(shared / "davis/DAVIS/JPEGImages/480p/tennis/00001.jpg")
    ).all()
    scenes = {
        s: [x["scene"]["image_index"] for x in open_shards(tmp_path / "clevrtex" / s)]
        for s in ("test", "val", "train")
    }
    assert scenes == {"test": [0], "val": [1], "train": list(range(2, 10))}
    video = open_shards(tmp_path / "clevrer/validation").by_key("1")
    assert (
        video["video.mp4"]
        == (shared / "clevrer/video_validation/video_10000-11000/video_10001.mp4").read_bytes()
    )
    assert video["annotation"]["scene_index"] == 10001
