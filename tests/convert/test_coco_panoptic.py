import hashlib
import io
import json
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from ocl_data import from_config, open_shards
from ocl_data.inspect.cards import card
from tests.support.data import cli, convert, picture, stock_samples

OUTER = "panoptic_annotations_trainval2017.zip"
BIG = 0xFFB43E  # Its three bytes differ, and overflow uint16.


def png(ids):
    file = io.BytesIO()
    colours = np.stack([ids & 255, ids >> 8 & 255, ids >> 16], axis=-1)
    Image.fromarray(colours.astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


class Tree:
    """Image 7 has a thing, stuff and unlabelled pixels. Image 12 has no segment."""

    def __init__(self, root):
        self.root, self.out = root / "raw", root / "out"
        self.ids = {7: np.zeros((12, 16), int), 12: np.zeros((12, 16), int)}
        self.ids[7][:4], self.ids[7][8:, :8] = BIG, 5
        self.segments = [
            {"id": BIG, "category_id": 200, "iscrowd": 0, "area": 64, "bbox": [0, 0, 16, 4]},
            {"id": 5, "category_id": 1, "iscrowd": 1, "area": 32, "bbox": [0, 8, 8, 4]},
        ]
        self.images = [
            {"id": n, "file_name": f"{n:012}.jpg", "height": 12, "width": 16} for n in (7, 12)
        ]
        self.annotations = [
            {"image_id": 12, "file_name": f"{12:012}.png", "segments_info": []},
            {"image_id": 7, "file_name": f"{7:012}.png", "segments_info": self.segments},
        ]

    def write(self, packed=0):
        """`packed` is 0 for plain files, 1 with the inner zips, and 2 as it is published."""
        categories = [
            {"id": 1, "name": "person", "isthing": 1},
            {"id": 200, "name": "rug-merged", "isthing": 0},
        ]
        content = {"images": self.images, "annotations": self.annotations, "categories": categories}
        files, labels = {}, {}
        for subset in ("train2017", "val2017"):
            images = {f"{subset}/{n:012}.jpg": picture(seed=n) for n in self.ids}
            files |= {f"{subset}.zip": zipped(images)} if packed else images
            pngs = {f"panoptic_{subset}/{n:012}.png": png(ids) for n, ids in self.ids.items()}
            inner = {f"panoptic_{subset}.zip": zipped(pngs)} if packed else pngs
            inner[f"panoptic_{subset}.json"] = json.dumps(content).encode()
            labels |= {f"annotations/{name}": data for name, data in inner.items()}
        for name, data in (files | ({OUTER: zipped(labels)} if packed == 2 else labels)).items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data)
        return self

    def convert(self, ok=True, **options):
        options = {"raw": self.root, "out": self.out, "partial": True} | options
        return " ".join(convert("coco_panoptic", ok, **options).split())

    def split(self, name="val"):
        return open_shards(self.out / "coco2017_panoptic" / name)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def test_real_images_have_their_segments_in_the_order_of_the_json(shared, tmp_path):
    raw = shared / "coco-panoptic"
    convert("coco_panoptic", raw=raw, out=tmp_path, partial=True, splits="val")
    convert("coco", raw=raw, out=tmp_path, partial=True, splits="val")
    expected = json.loads((raw / "expected.json").read_text())["val"]
    shards = open_shards(tmp_path / "coco2017_panoptic/val")
    keys = [sample["__key__"] for sample in open_shards(tmp_path / "coco2017/val")]
    assert [sample["__key__"] for sample in shards] == keys and set(keys) == set(expected)
    stock = stock_samples(tmp_path / "coco2017_panoptic/val")
    for sample, theirs in zip(shards, stock, strict=True):
        wanted = expected[sample["__key__"]]
        segments, mask = wanted["segments"], sample["panoptic_mask"]
        assert mask.dtype == np.uint8
        assert mask.shape == (len(segments), wanted["height"], wanted["width"], 1)
        np.testing.assert_array_equal(theirs["panoptic_mask.npy.gz"], mask)
        for field, name, dtype in [
            ("id", "id", np.int32),
            ("bbox", "bbox", np.float32),
            ("area", "area", np.float32),
            ("category", "category_id", np.uint8),
            ("iscrowd", "iscrowd", np.uint8),
            ("isthing", "isthing", np.uint8),
        ]:
            values = np.array([segment[name] for segment in segments], dtype)
            np.testing.assert_array_equal(sample[f"panoptic_{field}"], values, strict=True)
        ids = (mask[..., 0] * sample["panoptic_id"][:, None, None]).sum(axis=0).astype("<u4")
        assert hashlib.sha256(ids.tobytes()).hexdigest() == wanted["id_map_sha256"]
        assert mask.sum(axis=0).max() == 1 and (ids == 0).sum() == wanted["void_pixels"]
        names = [shards.labels["panoptic_category"][str(n)] for n in sample["panoptic_category"]]
        assert names == [segment["name"] for segment in segments]
        with tarfile.open(tmp_path / "coco2017_panoptic/val/shard-000000.tar") as tar:
            jpeg = tar.extractfile(f"{sample['__key__']}.image.jpg").read()
        assert hashlib.sha256(jpeg).hexdigest() == wanted["jpeg_sha256"]
    assert len(shards.labels["panoptic_category"]) == 133


def test_every_layout_gives_the_same_shards(tmp_path):
    trees = [Tree(tmp_path / str(packed)).write(packed) for packed in range(3)]
    for tree in trees:
        tree.convert()
    assert len({t.split(name).fingerprint for t in trees for name in ("train", "val")}) == 1
    sample = trees[2].split().by_key("7")
    np.testing.assert_array_equal(
        sample["panoptic_mask"][..., 0], [trees[2].ids[7] == BIG, trees[2].ids[7] == 5]
    )
    assert sample["panoptic_isthing"].tolist() == sample["panoptic_iscrowd"].tolist() == [0, 1]


def test_a_replaced_zip_is_read_anew(tree):
    tree.write(2).convert(splits="val")
    tree.ids[7][5, 5] = 5
    tree.write(2).convert(splits="val")
    assert tree.split().by_key("7")["panoptic_mask"][1, 5, 5] == 1


def test_the_images_of_coco_are_not_fetched_again(tree, tmp_path, serve, monkeypatch):
    tree.write(2)
    (tmp_path / "mirror/annotations").mkdir(parents=True)
    (tree.root / OUTER).rename(tmp_path / "mirror/annotations" / OUTER)
    (tmp_path / "data").mkdir()
    tree.root.rename(tmp_path / "data/coco")
    monkeypatch.chdir(tmp_path)
    mirror = serve(tmp_path / "mirror").url
    convert("coco_panoptic", mirror=mirror, out=tree.out, partial=True, workers=2)
    assert len(tree.split("train")) == 2 and (tmp_path / "data/coco" / OUTER).is_file()


def test_an_image_without_segments_loads_and_is_shown(tree, monkeypatch):
    tree.write().convert()
    empty = tree.split().by_key("12")
    assert empty["panoptic_mask"].shape == (0, 12, 16, 1) and empty["panoptic_bbox"].shape == (0, 4)
    monkeypatch.setenv("DATASET_PREFIX", str(tree.out))
    data = from_config("dataset=coco_panoptic", "dataset.num_workers=0", "dataset.batch_size=2")
    [batch] = data.val_dataloader()
    assert sorted(batch["panoptic_mask"].sum((1, 2, 3, 4)).tolist()) == [0, 96]
    assert set(card(empty).panels) == {"image"}
    shown = card(tree.split().by_key("7"))
    assert set(shown.panels) == {"image", "panoptic_mask", "panoptic_bbox"}
    assert shown.notes["panoptic_category"] == "rug-merged (200), person (1)"
    counted = " ".join(cli("stats", tree.out / "coco2017_panoptic/val").output.split())
    assert "stuff is not counted. 0 to 1, median 0.5, mean 0.50; 1 in all" in counted


PNG = "panoptic_val2017/000000000007.png"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.segments.pop(), f"{PNG} has the segment ids [5], which"),
        (lambda t: t.ids[7][8:].fill(0), f"{PNG} has no pixel of the segments [5]"),
        (lambda t: t.images[0].update(width=17), f"{PNG} is 16x12, but the JSON gives 17x12"),
        (lambda t: t.segments[0].update(id=5), "lists a segment id twice for 000000000007.png"),
        (lambda t: t.segments[0].update(category_id=9), "000000000007.png the categories [9]"),
        (lambda t: t.segments[0].update(category_id=256), "is not in the expected format"),
        (lambda t: t.annotations.pop(), "has no annotation of its own for image 7"),
        (lambda t: t.images.pop(), "has an annotation of image 12"),
        (lambda t: t.annotations.append(t.annotations[0]), "has an annotation of image 12"),
        (lambda t: t.ids.pop(7), f"{PNG} is missing"),
    ],
)
def test_files_that_disagree_are_named(tree, spoil, message):
    spoil(tree)
    assert message in tree.write().convert(False, splits="val")


def test_a_photograph_of_another_size_and_absent_pngs_are_named(tree):
    tree.write(1)
    (tree.root / "val2017.zip").write_bytes(
        zipped({f"val2017/{n:012}.jpg": picture(height=13) for n in tree.ids})
    )
    assert "is 16x13, but its mask" in tree.convert(False, splits="val")
    (tree.root / "annotations/panoptic_val2017.zip").unlink()
    assert "panoptic_val2017.zip is missing, and so is" in tree.convert(False, splits="val")


def test_an_excerpt_needs_partial(tree):
    output = convert("coco_panoptic", False, raw=tree.write().root, out=tree.out, splits="val")
    assert "has 2 samples, and the published data has 5,000" in output
