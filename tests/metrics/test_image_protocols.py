"""The image recipes against what each paper's own code gave, and on data that does not fit."""

import io
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from PIL import Image

from ocl_data import from_config, write_shards
from ocl_data.config.compose import compose
from ocl_data.errors import ConfigError, MissingFieldError, TransformError
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery
from tests.support.data import assert_same, cli, convert, keys, make_tar, picture

NAMES = [name for name, protocol in PROTOCOLS.items() if protocol.ignore]
ON_COCO = ["spot_coco", "dinosaur_coco_320", "videosaur_coco", "slotdiffusion_coco"]
PLANES = "evaluation.planes"


def load(recipe, *overrides, dataset="coco", **shards):
    places = [f"dataset.{s}_shards={shards.get(s, 'null')}" for s in ("train", "val", "test")]
    settings = "dataset.num_workers=0", *(places if shards else ()), *overrides
    return from_config(f"dataset={dataset}", f"recipe={recipe}", *settings)


def golden(shared, name):
    folder = shared / "peer-golden" / name
    arrays = (np.load(folder / file) for file in ("tensors.npz", "slots.npz"))
    return json.loads((folder / "expected.json").read_text()), *arrays


def assert_papers_masks(ours, tensors, prefix):
    """`ours` has `instance_planes` too."""
    theirs = {n.removeprefix(prefix): tensors[n] for n in tensors if n.startswith(prefix)}
    ours = {name: np.asarray(value) for name, value in ours.items()}
    ids, ignore, planes = ours["instance_mask"], ours["ignore_mask"], ours["instance_planes"]
    if "class_mask" in theirs:
        assert_same(ids, theirs["instance_mask"], path=prefix)
        assert_same(ours["class_mask"], theirs["class_mask"], path=prefix)
        assert_same(ignore, theirs["ignore_mask"].reshape(ids.shape), path=prefix)
        return
    if "segment" in theirs:
        assert_same((ids == 0) & ~ignore, theirs["segment"][0], path=prefix)
        wanted, ignored = theirs["segment"][1:], ~theirs["segment"].any(0)
    elif "panoptic_mask" in theirs:
        wanted, ignored = theirs["panoptic_mask"] != 0, theirs["panoptic_ignore_mask"][0]
    else:
        wanted = theirs.get("segmentations", theirs.get("instance_mask")) != 0
        ignored = wanted.sum(0) > 1
    if "segmentation_mask" in theirs:
        assert_same(ours["class_mask"], theirs["segmentation_mask"].max(0), path=prefix)
    assert_same(planes[: len(wanted)], wanted, path=prefix)
    assert_same(ignore, ignored, path=prefix)
    assert ids.dtype == np.uint8 and not planes[len(wanted) :].any()
    assert np.take_along_axis(np.concatenate([~planes.any(0)[None], planes]), ids[None], 0).all()


@pytest.fixture(scope="module")
def real(shared, coco, tmp_path_factory):
    root = tmp_path_factory.mktemp("protocols")
    (root / "coco2017").symlink_to(coco)
    for name in ("spot_voc", "ocb_coco"):
        source, _, raw, *rest = golden(shared, name)[0]["convert"]
        cli("convert", source, "--raw", shared / raw, *rest, "--out", root, "--no-download")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_pixels_masks_and_scores_equal_the_papers(shared, real, monkeypatch, name):
    monkeypatch.setenv("DATASET_PREFIX", str(real))
    expected, tensors, slots = golden(shared, name)
    data = load(name, f"{PLANES}=63", "dataset.eval_batch_size=1", dataset=expected["dataset"])
    loader, overall, seen = data.val_dataloader(), ObjectDiscovery(name, per_sample=True), []
    assert loader.planned
    deviation = np.array([0.5] if "slotdiff" in name else [0.229, 0.224, 0.225])[:, None, None]
    for batch in (batch for batch in loader if batch["__key__"][0] in expected["keys"]):
        [key], stride = batch["__key__"], expected["pixel_stride"]
        pixels, wanted = batch["image"][0, :, ::stride, ::stride].numpy(), tensors[f"{key}/image"]
        rounding = np.spacing(abs(wanted)).astype(float) / 2 + 1e-6
        assert (abs(pixels - wanted) <= 1 / 255 / deviation + rounding).all(), key
        masks = {n: v[0] for n, v in batch.items() if n.endswith(("mask", "planes"))}
        assert_papers_masks(masks, tensors, f"{key}/")
        overall.update(torch.tensor(slots[key]).float()[None], batch)
        seen.append(key)
    assert sorted(seen) == sorted(expected["keys"]) == list(overall.per_sample)
    for key, found in overall.per_sample.items():
        scores = {n: math.nan if v is None else v for n, v in expected["per_sample"][key].items()}
        assert found == pytest.approx(scores, abs=1e-4, nan_ok=True), key
    found = {n: v.item() for n, v in overall.compute().items()}
    assert found == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_COCO[1:])
def test_recipes_without_crowds_drop_them(coco, name):
    loaders = (load(name, val=coco / split).val_dataloader() for split in ("val", "val_nocrowd"))
    assert_same(*map(list, loaders))


def stored_scene(tensors, key, name):
    """A corner's scene in the fields that the converters write."""
    objects, category, crowd, void = (
        tensors[f"{key}/{part}"] for part in ("objects", "category", "iscrowd", "void")
    )
    sample = {"image": np.zeros((*void.shape, 3), np.uint8)}
    if name in ON_COCO:
        fields = {"mask": objects[..., None].view("u1"), "category": category, "iscrowd": crowd}
        return sample | {f"instance_{n}": v for n, v in fields.items() if len(objects)}
    ids = (objects * np.arange(1, len(objects) + 1, dtype="u1")[:, None, None]).max(0, initial=0)
    if name == "spot_voc":
        classes = np.array(
            [0, *({1: 15, 3: 7, 17: 8, 18: 12, 62: 9, 63: 18, 75: 20}[c] for c in category)], "u1"
        )[ids]
        maps = {"segmentation-instance": ids, "segmentation-class": classes}
        return sample | {n: np.where(void, 255, v)[..., None] for n, v in maps.items()}
    planes = (ids == np.array([*range(1, len(objects) + 1), 0])[:, None, None]) & ~void
    fields = {
        "mask": planes[..., None].view("u1"),
        "id": np.arange(len(planes)) + 1,
        "iscrowd": np.append(crowd, 0),
        "isthing": np.append(np.ones_like(crowd), 0),
    }
    return sample | {f"panoptic_{n}": v[planes.any((1, 2))] for n, v in fields.items()}


@pytest.mark.parametrize("name", NAMES)
def test_corner_scenes_give_the_papers_masks(shared, name):
    expected, tensors, _ = golden(shared, "metrics-corners")
    config = compose("dataset=base", f"recipe={name}", "dataset.mask_size=8", f"{PLANES}=63")
    step = instantiate(config.dataset.eval_transforms.masks.transform)
    for key in expected["keys"]:
        assert_papers_masks(step(stored_scene(tensors, key, name)), tensors, f"{key}/{name}/")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A user's export: an object and a crowd; no annotation; 300 objects; only a crowd."""
    root = tmp_path_factory.mktemp("own")
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(4)]
    for n in range(4):
        (root / f"{n}.jpg").write_bytes(picture(40, 40, seed=n))
    boxes = [(0, 0, 0, 20, 0, 0), (0, 10, 10, 20, 1000, 1), (3, 0, 0, 9, 12, 1)]
    boxes += [(2, n % 20 * 2, n // 20 * 2, 2, 13, 0) for n in range(300)]
    annotations = [
        {"image_id": image, "bbox": [x, y, side, side], "category_id": category, "iscrowd": crowd}
        for image, x, y, side, category, crowd in boxes
    ]
    (root / "own.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    convert(
        "coco-json", annotations=root / "own.json", images=root, out=root / "s", fill_boxes=True
    )
    return root / "s"


@pytest.mark.parametrize("name", ON_COCO)
def test_a_users_own_export(own, name):
    data = load(name, "dataset.batch_size=1", "dataset.eval_batch_size=4", train=own, val=own)
    [batch], crowds = data.val_dataloader(), name == "spot_coco"
    assert batch["protocol"] == [name] * 4
    assert [len(ids.unique()) - 1 for ids in batch["instance_mask"]] == [1 + crowds, 0, 300, crowds]
    assert batch["ignore_mask"].any() == crowds
    if name != "videosaur_coco":
        assert [len(ids.unique()) - 1 for ids in batch["class_mask"]] == [1 + crowds, 0, 1, crowds]
    masks = {"instance_mask", "ignore_mask"} | ({"class_mask"} & set(batch))
    assert {n for n in batch if n[:2] != "__"} == {"image", "protocol", "batch_size"} | masks
    training = list(loader := data.train_dataloader())
    assert loader.planned
    assert sorted(keys(training)) == list("023" if "slotdiff" in name else "0123")
    assert {n for one in training for n in one if n[:2] != "__"} == {"image", "batch_size"}


@pytest.mark.parametrize("rule", ["crowds=false", "overlap=highest_class", "grid.nearest=opencv"])
def test_a_changed_mask_rule_is_not_the_papers_protocol(own, rule):
    data = load("spot_coco", f"dataset.eval_transforms.masks.transform.{rule}", val=own)
    [batch], slots = data.val_dataloader(), torch.ones(4, 1, 2, 2)
    with pytest.raises(ConfigError, match=f"other rules for masks.transform.{rule.split('=')[0]}"):
        ObjectDiscovery("spot_coco").update(slots, batch)
    ObjectDiscovery(replace(PROTOCOLS["spot_coco"], recipe=None)).update(slots, batch)


def test_more_objects_than_planes_is_an_error(own):
    with pytest.raises(TransformError, match="300 objects, but `planes` is 63"):
        list(load("videosaur_coco", f"{PLANES}=63", val=own).val_dataloader())


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    write_shards([{"image.jpg": picture(), "instance_masks_2": np.zeros(3)}] * 2, folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_split_without_the_masks_is_refused(unlabelled, name):
    field, dataset = (
        ("instance_mask", "coco")
        if name in ON_COCO
        else ("segmentation-instance", "voc2012_trainaug")
        if name == "spot_voc"
        else ("panoptic_mask", "coco_panoptic")
    )
    first = "{_target_:ocl_data.preprocessing.DropEntries,keys:[x]}"  # It may write any field.
    step = f"{{_target_:ocl_data.transforms.Map,transform:{first},fields:[],batch_transform:false}}"
    with pytest.raises(MissingFieldError, match=f"'{field}'.*dataset={dataset}[,.]"):
        load(name, f"+dataset.eval_transforms.a={step}", val=unlabelled).val_dataloader()


def test_long_tars_without_the_masks_are_refused(tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (2, 2)).save(file, "PNG")
    members = {f"{n}.image.png": file.getvalue() for n in range(1100)}
    tar = make_tar(tmp_path / "a.tar.gz", members, "w:gz")
    with pytest.raises(MissingFieldError, match=r"'instance_mask'.*dataset=coco"):
        next(iter(load("spot_coco", val=tar).val_dataloader()))


def test_slotdiffusion_does_not_train_on_a_split_without_annotations(unlabelled):
    with pytest.raises(MissingFieldError, match=r"'instance_category'.*dataset=coco"):
        load("slotdiffusion_coco", train=unlabelled).train_dataloader()


def test_spot_refuses_a_split_whose_crowds_were_removed(own, tmp_path):
    shutil.copytree(own, tmp_path / "val_nocrowd")
    make_tar(tmp_path / "tars/val_nocrowd/a.tar.gz", {"0.image.jpg": picture()}, "w:gz")
    for place in ("val_nocrowd", "val_nocrowd/", "tars/val_nocrowd/a.tar.gz"):
        with pytest.raises(ConfigError, match=r"crowds were removed.*dataset=coco"):
            load("spot_coco", val=f"{tmp_path}/{place}").val_dataloader()


def test_spot_refuses_it_under_another_name(coco, tmp_path):
    shutil.copytree(coco / "val_nocrowd", tmp_path / "val")
    with pytest.raises(ConfigError, match="crowds were removed"):
        load("spot_coco", val=tmp_path / "val").val_dataloader()
