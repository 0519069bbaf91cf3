"""EntitySeg through `coco-json`, on made-up files in its layout."""

import io

import numpy as np
import pytest
from PIL import Image

from ocl_data import from_config, open_shards
from tests.convert.test_ytvis import TEXT, dump
from tests.support.data import convert, picture, write

FOLDERS = "images_merge", "entity_02_11598/images", "images_03_10049"
PARTS = "entity_01_11580/", "entity_02_11598/", "entity_03_10049/"


def entityseg(root, names, ok=True, **options):
    content = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": [
            {"image_id": n, "category_id": category, "segmentation": TEXT}
            for n, category in enumerate((0, 256, 643))
        ],
        "categories": [
            {"id": n, "name": f"c{n}", "type": "thing" if n % 2 else "stuff"} for n in range(644)
        ],
    }
    files = {f"lr/{folder}/{n}.jpg": picture(seed=n) for n, folder in enumerate(FOLDERS)}
    write(root, files | {"val.json": dump(content)})
    paths = {"annotations": root / "val.json", "images": root / "lr", "out": root / "out"}
    return convert("coco-json", ok, **paths, **options)


@pytest.mark.parametrize("parts", [PARTS, ("", "", "")])
def test_images_are_found_by_name_and_all_classes_are_kept(tmp_path, parts):
    names = [f"{part}{n}.jpg" for n, part in enumerate(parts)]
    assert "0.jpg is missing" in entityseg(tmp_path, names, False)
    entityseg(tmp_path, names, search=True)
    shards = open_shards(tmp_path / "out")
    for n, sample in enumerate(shards):
        assert (sample["image"] == np.array(Image.open(io.BytesIO(picture(seed=n))))).all()
    assert [s["instance_category"].item() for s in shards] == [0, 256, 643]
    assert [s["instance_class"].item() for s in shards] == [644, 256, 643]
    assert [shards.labels["category_type"][n] for n in ("0", "643")] == ["stuff", "thing"]
    small = "dataset.batch_size=3", "dataset.num_workers=0", "dataset.image_size=12"
    made = from_config(
        "dataset=base", f"dataset.val_shards={tmp_path}/out", "recipe=basic_coco", *small
    )
    assert next(iter(made.val_dataloader()))["mask"].sum((1, 2, 3)).tolist() == [24] * 3


def test_the_path_comes_first_and_a_name_is_never_guessed(tmp_path):
    write(tmp_path, {f"lr/full/{FOLDERS[0]}/0.jpg": picture(24, 32)})
    assert "could be" in entityseg(tmp_path, ["0.jpg", "1.jpg", "2.jpg"], False, search=True)
    names = [f"{FOLDERS[0]}/0.jpg", "a/1.jpg", "b/1.jpg"]
    assert "both come down to" in entityseg(tmp_path, names, False, search=True)
    entityseg(tmp_path, [*names[:2], "2.jpg"], search=True)
    assert open_shards(tmp_path / "out").by_key("0")["image"].shape == (12, 16, 3)
