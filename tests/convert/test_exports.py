"""A labelling tool's export means what the tool meant, or is refused with the cause."""

import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from ocl_data import open_shards
from tests.support.data import assert_same, convert, picture, write

BLOCK = np.zeros((12, 16), np.uint8)
BLOCK[2:6, 3:9] = 1
BOX = [3, 2, 6, 4]
POLYGON = [[3, 2, 9, 2, 9, 6, 3, 6]]
RUNS = {"size": [12, 16], "counts": [38, *[4, 8] * 5, 4, 90]}


def export(root, objects, ok=True, name="coco-json", image=None, more=(), **options):
    """One picture of 16x12 in both formats. The sample, or the error."""
    tracks = [
        {"segmentations": [one.get("segmentation")], "bboxes": [one.get("bbox")]} | one
        for one in objects
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 12, "width": 16}],
        "videos": [{"id": 1, "file_names": ["a.jpg"], "height": 12, "width": 16}],
        "annotations": [{"image_id": 1, "video_id": 1, "category_id": 1} | one for one in tracks],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }
    text = json.dumps(content | dict(more))
    write(root, {"images/a.jpg": image or picture(), "a.json": text.encode()})
    paths = {"annotations": root / "a.json", "images": root / "images", "out": root / "out"}
    said = convert(name, ok, **paths, **options)
    return open_shards(root / "out")[0] if ok else " ".join(said.split())


@pytest.mark.parametrize("name", ["coco-json", "ytvis-json"])
@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        ({"bbox": BOX}, {}, "--fill-boxes"),
        ({"bbox": BOX, "segmentation": [[3, 2, 9, 6]]}, {}, "--fill-boxes"),
        ({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.9, 1.0]]}, {}, "relative coordinates"),
        ({"bbox": [0.9, 0.9, 0.8, 0.2]}, {"fill_boxes": True}, "relative coordinates"),
        ({"bbox": [0.2, 0.2, 0.4, 0.3], "segmentation": RUNS}, {}, "relative coordinates"),
        ({"segmentation": [[30, 2, 90, 2, 90, 6]]}, {}, "outside the picture"),
        ({"bbox": [9, 6, -6, -4]}, {"fill_boxes": True}, "negative width"),
        ({"bbox": [8, 6, 14, 10], "segmentation": [[8, 6, 14, 6, 14, 10, 8, 10]]}, {}, "corners"),
        ({"category_id": 0, "segmentation": POLYGON}, {}, "categories [0], which"),
        ({"category_id": 1 << 70}, {}, "annotations[0].category_id"),
        (
            {"segmentation": RUNS},
            {"more": {"categories": [{"id": 1, "name": n} for n in "ab"]}},
            "both have the id 1",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_stored_wrong_is_refused(tmp_path, name, entry, options, message):
    assert message in export(tmp_path, [entry], False, name, **options)
    assert not (tmp_path / "out/ocl-manifest.json").exists()


@pytest.mark.parametrize("outline", [None, [], [[3, 2, 9, 6]]])
def test_a_box_fills_the_mask_of_an_object_without_an_outline(tmp_path, outline):
    objects = [{"bbox": BOX, "segmentation": outline}]
    assert_same(export(tmp_path, objects, fill_boxes=True)["instance_mask"][0, ..., 0], BLOCK)
    video = export(tmp_path / "video", objects, name="ytvis-json", fill_boxes=True)
    assert_same(video["segmentations"][0, 0, ..., 0], BLOCK)


def test_boxes_that_cannot_fill_a_mask(tmp_path):
    turned = {"bbox": BOX, "attributes": {"rotation": 30.0}}
    assert "`rotation`" in export(tmp_path, [turned], False, fill_boxes=True)
    assert "neither an outline" in export(tmp_path, [{}], False, fill_boxes=True)


def test_a_pixel_in_the_corner_and_a_sliver_are_objects(tmp_path, caplog):
    corner = {"segmentation": {"size": [12, 16], "counts": [0, 1, 191]}, "bbox": [0, 0, 1, 1]}
    sliver = {"segmentation": [[3, 2, 9, 2, 9, 2.01]]}
    masks = export(tmp_path, [corner, sliver])["instance_mask"]
    assert masks.sum((1, 2, 3)).tolist() == [1, 0] and "mask is empty" in caplog.text


def test_cvats_masks_are_not_taken_for_crowds(tmp_path):
    drawn, painted = {"segmentation": POLYGON}, {"segmentation": RUNS, "iscrowd": 1}
    assert export(tmp_path / "coco", [drawn, painted])["instance_iscrowd"].tolist() == [False, True]
    cvat = [drawn, painted | {"attributes": {"occluded": False}}]
    for objects in cvat, [painted]:
        assert "--iscrowd masks" in export(tmp_path, objects, False)
    for meaning in "masks", "crowds":
        found = export(tmp_path / meaning, cvat, iscrowd=meaning)["instance_iscrowd"]
        assert found.tolist() == [False, meaning == "crowds"]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_label_studios_objects_lie_on_the_upright_photo(tmp_path, orientation):
    """Its polygons are scaled by the stored size, and its rectangles by the upright one."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo = picture(exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(photo))))
    height, width = upright.shape[:2]
    box = [width // 4, height // 2, width // 4, height // 4]
    objects = [{"segmentation": [[4, 6, 8, 6, 8, 9, 4, 9]], "bbox": [4, 6, 4, 3]}, {"bbox": box}]
    more = {"info": {"contributor": "Label Studio"}}
    sample = export(tmp_path, objects, image=photo, more=more, fill_boxes=True)
    wanted = np.zeros((2, height, width, 1), np.uint8)
    wanted[:, height // 2 : height * 3 // 4, width // 4 : width // 2] = 1
    np.testing.assert_allclose(sample["image"], upright, atol=2)
    assert_same(sample["instance_mask"], wanted)
    assert sample["instance_bbox"].tolist() == [box, box]


@pytest.mark.parametrize("name", ["coco-json", "ytvis-json"])
def test_masks_past_the_readers_limit_are_not_drawn(tmp_path, name):
    objects = [{"segmentation": POLYGON}] * 60
    said = export(tmp_path, objects, False, name, limit="member_bytes=10000")
    assert "60 masks" in said and "member_bytes" in said
