"""One check of a picture against its annotation, in every converter."""

import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ocl_data import from_config, open_shards
from tests.support.data import assert_same, cli, convert, picture, write

IDS = np.zeros((12, 16), np.uint8)
IDS[2:6, 3:9], IDS[8:, :2] = 1, 2
ONE = (IDS == 1).astype(np.uint8)
VOC_COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def saved(image, format="PNG", orientation=None, palette=None, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def photo(orientation, size=(12, 16), format="JPEG"):
    """A file that is stored in this size, its stored pixels, and those that a viewer shows."""
    data = saved(Image.open(io.BytesIO(picture(*size))), format, orientation)
    image = Image.open(io.BytesIO(data))
    return data, np.array(image), np.array(ImageOps.exif_transpose(image))


def in_folder(root, image, mask):
    write(root, {"raw/image/p.jpg": image, "raw/mask/p.png": mask})
    return "folder", {"raw": root / "raw", "masks": "mask"}, "", "image", "mask"


def in_davis(root, image, mask):
    files = {"JPEGImages/480p/v/00000.jpg": image, "Annotations/480p/v/00000.png": mask}
    write(root / "raw/DAVIS", files | {"ImageSets/2017/val.txt": b"v"})
    options = {"raw": root / "raw", "splits": "val", "partial": True}
    return "davis", options, "davis/val", "video", "segmentations"


def in_clevrtex(root, image, mask):
    files = {"x_000000.png": image, "x_000000_flat.png": mask, "x_000000.json": b"{}"}
    write(root / "raw/clevrtex_outd/0", files)
    options = {"raw": root / "raw", "partial": True}
    return "clevrtex_outd", options, "clevrtex_outd/test", "image", "mask"


def in_voc(root, image, mask, size=None, name="cat", year=2007):
    width, height = size or Image.open(io.BytesIO(mask)).size
    box = "<xmin>4</xmin><ymin>3</ymin><xmax>8</xmax><ymax>6</ymax>"
    xml = (
        f"<annotation><size><width>{width}</width><height>{height}</height></size>"
        f"<object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"
    )
    files = {"JPEGImages/p.jpg": image, "Annotations/p.xml": xml.encode()}
    files["ImageSets/Main/val.txt"] = b"p"
    if mask:
        files |= {"SegmentationClass/p.png": mask, "SegmentationObject/p.png": mask}
        files["ImageSets/Segmentation/val.txt"] = b"p"
    write(root / f"raw/VOCdevkit/VOC{year}", files)
    options = {"raw": root / "raw", "splits": "val", "partial": True}
    return f"voc{year}", options, "voc2007/val", "image", "segmentation-instance"


def in_coco(root, image, mask, categories=(1,), file_name="p.jpg", **more):
    width, height = Image.open(io.BytesIO(mask)).size
    annotations = [
        {"image_id": 1, "category_id": category, "bbox": [3, 2 + 5 * n, 6, 4]}
        | {"segmentation": [[3, 2 + 5 * n, 9, 2 + 5 * n, 9, 6 + 5 * n, 3, 6 + 5 * n]]}
        | more
        for n, category in enumerate(categories)
    ]
    notes = {
        "images": [{"id": 1, "file_name": file_name, "width": width, "height": height}],
        "annotations": annotations,
        "categories": [{"id": n, "name": f"thing {n}"} for n in categories],
    }
    write(root, {"images/p.jpg": image, "a.json": json.dumps(notes).encode()})
    options = {"annotations": root / "a.json", "images": root / "images"}
    return "coco-json", options, "", "image", "instance_mask"


def in_ytvis(root, image, mask):
    width, height = Image.open(io.BytesIO(mask)).size
    video = {"id": 1, "height": height, "width": width, "file_names": ["v/0.jpg"]}
    notes = json.dumps({"videos": [video], "annotations": []}).encode()
    write(root / "raw/train", {"JPEGImages/v/0.jpg": image, "instances.json": notes})
    options = {"raw": root / "raw", "splits": "train", "partial": True}
    return "ytvis2021", options, "ytvis2021/train", "video", "segmentations"


def converted(root, tree, ok=True, **more):
    """The picture and the mask, or the error."""
    name, options, split, image, mask = tree
    output = convert(name, ok, **options, **more, out=root / "out")
    if not ok:
        return output
    [sample] = open_shards(root / "out" / split)
    return sample[image].squeeze(), sample[mask].squeeze()


WITH_MASKS = [in_folder, in_davis, in_clevrtex, in_voc]
ALL = [*WITH_MASKS, in_coco, in_ytvis]


@pytest.mark.parametrize("make", ALL)
def test_every_orientation_is_settled_by_size_or_by_the_user(tmp_path, make):
    for orientation in range(2, 9):
        root = tmp_path / str(orientation)
        data, stored, shown = photo(orientation, (16, 12) if orientation > 4 else (12, 16))
        tree = make(root, data, saved(IDS))
        if orientation > 4:
            assert_same(converted(root, tree)[0], shown)
            assert "is 12x16, but" in converted(root, tree, False, exif="ignore")
        else:
            assert f"EXIF orientation {orientation}, and" in converted(root, tree, False)
            assert_same(converted(root, tree, exif="apply")[0], shown)
            assert_same(converted(root, tree, exif="ignore")[0], stored)
    data, stored, _ = photo(6)
    assert_same(converted(tmp_path, make(tmp_path, data, saved(IDS)))[0], stored)


@pytest.mark.parametrize("make", ALL)
def test_another_size_is_refused(tmp_path, make):
    message = converted(tmp_path, make(tmp_path, picture(), saved(IDS[:10])), False)
    assert "is 16x12, but" in message and "is 16x10" in message


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_photographs_without_annotations_load_upright(tmp_path, caplog, format):
    photos = [photo(orientation, format=format) for orientation in range(1, 9)]
    raw = write(tmp_path / "raw", {f"{n}.{format}": one[0] for n, one in enumerate(photos)})
    convert("folder", raw=raw, out=tmp_path / "out", workers=2 * (format == "JPEG"))
    assert_same([s["image"] for s in open_shards(tmp_path / "out")], [one[2] for one in photos])
    if format != "TIFF":
        assert f"7 sample(s), such as 1.{format}, had an EXIF orientation" in caplog.text
        assert "[turned upright]" in cli("get", tmp_path / "out", 5).output
        convert("folder", raw=raw, out=tmp_path / "out", exif="ignore")
        assert_same([s["image"] for s in open_shards(tmp_path / "out")], [p[1] for p in photos])
        assert "do not load upright" in caplog.text


def with_alpha(rgb, alpha):
    return np.dstack([rgb, 255 * alpha]).astype(np.uint8)


DEEP = IDS.astype(np.uint16) * 300
WHITE = np.repeat(255 * ONE[..., None], 3, axis=2)
VOID = np.where(IDS == 2, 255, IDS).astype(np.uint8)
MASKS = {
    "palette": (saved(IDS, palette=VOC_COLOURS), IDS),
    "palette with only void": (saved(255 * ONE, palette=[[9, 9, 9]] * 256), 255 * ONE),
    "grey": (saved(IDS), IDS),
    "grey with void": (saved(VOID), VOID),
    "0 and 255": (saved(255 * ONE), ONE),
    "0 and 255 in a palette": (saved(Image.fromarray(255 * ONE).convert("P")), ONE),
    "black and white as RGB": (saved(WHITE), ONE),
    "1 bit": (saved(ONE > 0), ONE),
    "16 bits": (saved(DEEP), DEEP),
    "16 bits as RGB": (cv2.imencode(".png", np.dstack([DEEP] * 3))[1].tobytes(), DEEP),
    "VOC's colours": (saved(VOC_COLOURS[IDS]), IDS),
    "VOC's colours with alpha": (saved(with_alpha(VOC_COLOURS[IDS], IDS > 0)), IDS),
    "alpha alone": (saved(with_alpha(0 * WHITE, ONE)), ONE),
}


@pytest.mark.parametrize("make", WITH_MASKS)
def test_masks_however_they_are_saved(tmp_path, make):
    for name, (data, ids) in MASKS.items():
        mask = converted(tmp_path / name, make(tmp_path / name, picture(), data))[1]
        assert_same(mask, ids, path=name)


SOFT = cv2.GaussianBlur(np.kron(255 * ONE, np.ones((8, 8), np.uint8)), (7, 7), 2)
OWN_COLOURS = np.array([[255, 255, 255], [255, 0, 0], [0, 0, 255]], np.uint8)


@pytest.mark.parametrize(
    ("mask", "message", "values", "ids"),
    [
        (saved(OWN_COLOURS[IDS]), "#0000ff,#ff0000,#ffffff", "white,#ff0000,blue", IDS),
        (saved(255 * ONE, "JPEG", quality=90), "compressed with loss", "threshold", ONE),
        (saved(SOFT), "soft edges", "threshold", (SOFT > 127).astype(np.uint8)),
    ],
    ids=["colours", "jpeg", "soft"],
)
def test_masks_that_need_a_word_from_the_user(tmp_path, mask, message, values, ids):
    tree = in_folder(tmp_path, picture(*ids.shape), mask)
    assert message in converted(tmp_path, tree, False)
    assert_same(converted(tmp_path, tree, mask_values=values)[1], ids)


@pytest.mark.parametrize("other", ["a", "z"])
def test_a_mask_of_only_255_among_masks_of_ids_needs_a_word(tmp_path, other):
    tree = name, options, *_ = in_folder(tmp_path, picture(), saved(255 * ONE))
    write(tmp_path / "raw", {f"image/{other}.jpg": picture(), f"mask/{other}.png": saved(IDS)})
    assert "p.png holds only 0 and 255" in converted(tmp_path, tree, False)
    for values, ids in {"ids": 255 * ONE, "binary": ONE}.items():
        convert(name, **options, out=tmp_path / values, mask_values=values)
        assert_same(open_shards(tmp_path / values).by_key("p")["mask"][..., 0], ids)


def test_voc_sizes_classes_and_trees_without_masks(tmp_path):
    assert "is 500x375" in converted(
        tmp_path, in_voc(tmp_path, picture(), saved(IDS), (500, 375)), False
    )
    tree = in_voc(tmp_path, picture(), saved(IDS), name="helmet")
    assert "'helmet' is none of VOC's classes" in converted(tmp_path, tree, False)
    name, options, *_ = in_voc(tmp_path, picture(), None, (0, 0), year=2012)
    convert(name, **options, out=tmp_path / "out")
    [sample] = open_shards(tmp_path / "out/voc2012_detection/val")
    assert sample["objects"]["bbox"].tolist() == [[0.25, 0.25, 0.5, 0.5]]


@pytest.mark.parametrize(
    "file_name",
    [
        "{}/images/p.jpg",
        "C:\\Users\\me\\p.jpg",
        "/data/upload/p.jpg",
        "../images/p.jpg",
        "images/p.jpg",
    ],
)
def test_coco_file_names_as_tools_write_them(tmp_path, file_name):
    tree = in_coco(tmp_path, picture(), saved(IDS), file_name=file_name.format(tmp_path))
    assert_same(converted(tmp_path, tree)[1], ONE)


def test_coco_file_names_never_come_down_to_one_file(tmp_path):
    tree = in_coco(tmp_path, picture(), saved(IDS))

    def refusal(*names):
        images = [{"id": n, "file_name": name} for n, name in enumerate(names)]
        (tmp_path / "a.json").write_text(json.dumps({"images": images}))
        return converted(tmp_path, tree, False)

    assert "both come down to p.jpg" in refusal("/left/p.jpg", "/right/p.jpg")
    assert "left/p.jpg is missing" in refusal("p.jpg", "left/p.jpg")
    assert "absolute path 'D:/q.jpg'" in refusal("D:/q.jpg")


@pytest.mark.parametrize(
    ("categories", "classes", "dtype"),
    [((0, 1), [2, 1], "uint8"), ((7, 1203), [7, 1203], "int32"), ((255, 0), [255, 256], "int32")],
)
def test_the_coco_recipes_take_any_category_ids(tmp_path, monkeypatch, categories, classes, dtype):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    name, options, *_ = in_coco(tmp_path, picture(), saved(IDS), categories)
    convert(name, **options, out=tmp_path / "coco2017/val")
    shards = open_shards(tmp_path / "coco2017/val")
    assert shards[0]["instance_category"].tolist() == list(categories)
    named = [shards.labels["instance_class"][str(number)] for number in classes]
    assert named == [f"thing {number}" for number in categories]
    for recipe in ("dinosaur_coco", "slot_attention_coco", "slate_coco"):
        data = from_config("dataset=coco", f"recipe={recipe}", "dataset.num_workers=0")
        [batch] = data.val_dataloader()
        assert str(batch["instance_mask"].dtype) == f"torch.{dtype}"
        assert batch["instance_mask"].amax((0, 2, 3)).tolist() == classes
        assert batch["segmentation_mask"].amax((0, 2, 3)).tolist() == sorted(classes)


def test_cocos_own_class_names(coco):
    labels = open_shards(coco / "val").labels
    assert (labels["instance_category"]["1"], labels["instance_category"]["90"]) == (
        "person",
        "toothbrush",
    )
    assert len(labels["instance_category"]) == 80 and "1" not in labels["stuff_category"]


def test_nan_in_an_export_is_an_absent_number(tmp_path):
    tree = in_coco(tmp_path, picture(), saved(IDS), area=float("nan"), caption='a "NaN", NaN')
    converted(tmp_path, tree)
    [sample] = open_shards(tmp_path / "out")
    assert sample["instance_area"].tolist() == [24] and sample["caption"] == ['a "NaN", NaN']


def test_json_with_nan_beside_a_picture(tmp_path):
    raw = write(tmp_path / "raw", {"p.jpg": picture(), "p.json": b'{"depth": NaN}'})
    convert("folder", raw=raw, out=tmp_path / "out")
    assert np.isnan(open_shards(tmp_path / "out")[0]["json"]["depth"])
