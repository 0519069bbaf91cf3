"""Converters record what their fields hold."""

from pathlib import Path

import numpy as np
import pytest

import ocl_data
from ocl_data.config.compose import compose
from ocl_data.convert import registry
from ocl_data.shards import manifest
from ocl_data.storage import Store
from tests.support.data import ROOT, convert, make_tar


def stored_kinds(folder):
    return manifest.require(Store(), str(folder)).base.kinds


NOT_CONVERTED = {"base", "dummy_dataset", "folder", "videos_256", "clevrer_masks"}
LACKS = {"coco2014_20k": "stuff", "voc2012": "segmentation", "voc2012_trainval": "segmentation"}
CONFIGS = sorted(
    {path.stem for path in Path(ROOT, "configs/dataset").glob("*.yaml")} - NOT_CONVERTED
)


def spatial(kinds):
    """Only new splits have `stuffthings_mask` as ids."""
    kinds = {field: kind for field, kind in kinds.items() if field != "stuffthings_mask"}
    return {field: kind for field, kind in kinds.items() if kind not in ("label", "text")}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gives_older_splits_the_kinds_that_its_converter_records(name):
    configured = compose(f"dataset={name}").dataset.kinds
    recorded = spatial(registry.find(name)[0].field_kinds)
    recorded = {f: kind for f, kind in recorded.items() if not f.startswith(LACKS.get(name, ()))}
    assert spatial(configured) == recorded != {}


def test_repacking_keeps_kinds_class_names_and_frame_fields(tmp_path):
    convert("shapes", samples=2, splits="train", out=tmp_path)
    convert("webdataset", raw=tmp_path / "shapes/train", out=tmp_path / "a", fields="mask,shape")
    assert stored_kinds(tmp_path / "a") == {"mask": "planes:background", "shape": "label"}
    assert ocl_data.open_shards(tmp_path / "a").labels["shape"][1] == "circle"
    ocl_data.write_shards([{"action": np.zeros((5, 2))}], tmp_path / "b", frame_fields=["action"])
    convert("webdataset", raw=tmp_path / "b", out=tmp_path / "c")
    assert manifest.require(Store(), str(tmp_path / "c")).base.frame_fields == ["action"]


def test_repacking_loses_no_field_unasked(tmp_path):
    make_tar(tmp_path / "raw/a.tar", {"1.label.cls": b"1", "2.label.cls": b"2", "2.rare.txt": b"x"})
    places = {"raw": tmp_path / "raw", "out": tmp_path / "out"}
    assert "Did you mean 'label'" in convert(
        "webdataset", False, **places, fields="rare,label,lable"
    )
    convert("webdataset", **places, fields="label")
    ocl_data.derive(str(tmp_path / "out"), "more", lambda sample: {"twice": 2 * sample["label"]})
    said = convert("webdataset", False, raw=tmp_path / "out", out=tmp_path / "again")
    assert "columns ['more']" in said and "--fields label" in said
