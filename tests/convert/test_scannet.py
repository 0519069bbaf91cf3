import io

import numpy as np
import pytest
from PIL import Image

from ocl_data import from_config, open_shards
from tests.convert.test_ytvis import pack
from tests.support.data import assert_same, convert, write

IDS = np.zeros((128, 128), np.uint8)
IDS[:8, :8], IDS[64:, 64:] = 1, 2
RED = (IDS[..., None] > 0) * np.uint8([200, 20, 0])


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tree(split, image=RED):
    kinds = {"image": image, "mask": IDS, "image_C": RED // 2, "mask_SU": IDS * 3}
    return {f"{split}/{kind}/{n:05}.png": png(v) for kind, v in kinds.items() for n in (0, 1)}


@pytest.mark.parametrize(("name", "title"), [("scannet", "ScanNet"), ("ycb", "YCB")])
@pytest.mark.parametrize("place", ["", "{}", "{}.zip", "PNG/{}.zip"])
def test_from_the_published_layout_to_a_batch(tmp_path, monkeypatch, name, title, place):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    for split in ("train", "test"):
        write(raw := tmp_path / "raw", tree(split, RED // 4))  # The other dataset's.
        path = raw / place.format(f"{title}_{split}")
        (pack if place.endswith(".zip") else write)(path, tree(split))
    convert(name, raw=raw, partial=True)
    shards = open_shards(tmp_path / name / "train")
    assert [sample["__key__"] for sample in shards] == ["00000", "00001"]
    assert_same(shards.by_key("00001")["image"], RED)
    assert_same(shards.by_key("00001")["mask"], IDS[..., None])
    small = "dataset.batch_size=2", "dataset.num_workers=0"
    batch = next(iter(from_config(f"dataset={name}", "recipe=basic_ids", *small).val_dataloader()))
    assert batch["image"].shape == (2, 3, 128, 128)
    assert batch["mask"].sum((-2, -1)).tolist() == [[128 * 128 - 64 - 4096, 64, 4096]] * 2


@pytest.mark.parametrize("lost", ["test/image/00001.png", "test/mask/00000.png"])
def test_an_unpaired_file_and_a_short_split_are_errors(tmp_path, lost):
    (write(tmp_path / "raw", tree("test")) / lost).unlink()
    options = {"raw": tmp_path / "raw", "out": tmp_path / "out", "splits": "test"}
    assert "published data has 2,000" in convert("ycb", False, **options)
    assert f"{lost} is missing" in convert("ycb", False, partial=True, **options)
