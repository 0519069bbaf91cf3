import html

import numpy as np
import pytest

from ocl_data import open_shards, show
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.inspect import drawing
from ocl_data.inspect.cards import Hints, card
from ocl_data.inspect.layouts import class_names, common_entries, converted_kinds
from ocl_data.inspect.preview import _hints, config_cards
from ocl_data.types import Kind
from tests.support.data import cli

IMAGE = np.full((48, 48, 3), 100, np.uint8)
PLANES = np.zeros((2, 48, 48, 1), np.uint8)
PLANES[0, 4:20, 4:44], PLANES[1, 28:44, 4:44] = 1, 1
NAMES = {"instance_category": {"3": "cat", "200": "dog"}}
KINDS = converted_kinds({"command": "convert coco"}, {})


@pytest.fixture
def tags(monkeypatch):
    """The names that each panel draws, from top to bottom."""
    drawn, with_tags = [], drawing.with_tags

    def noting(frames, found):
        drawn.append([tag.text for tag in sorted(found[0], key=lambda tag: tag.y)])
        tagged = with_tags(frames, found)
        assert (tagged != frames).any()
        return tagged

    monkeypatch.setattr(drawing, "with_tags", noting)
    return drawn


@pytest.mark.parametrize(
    "ids", [np.uint8([1, 2]), np.uint16([256, 512]), np.int32([1, 257]), np.int32([255, 65536])]
)
def test_ids_of_any_size_get_colours_of_their_own(ids):
    mask = (PLANES * ids[:, None, None, None]).sum(axis=0, dtype=ids.dtype)
    [panel] = card(show({"image": IMAGE, "a": mask}, {"a": "ids"})).panels["a"].astype(int)
    first, second, background = panel[48, 96], panel[144, 96], panel[96, 96]
    assert background.tolist() == [60] * 3
    assert min(np.ptp(first), np.ptp(second), np.abs(first - second).max()) > 30


def test_only_a_declared_void_is_white():
    sample = {"image": IMAGE, "a": 255 * PLANES[0], "b": 255 * PLANES[0]}
    panels = card(show(sample, {"a": "ids", "b": "ids:void=255"})).panels
    assert np.ptp(panels["a"][0, 48, 96]) > 30 and np.ptp(panels["b"][0, 48, 96]) == 0


def test_boxes_planes_and_notes_have_names(tags):
    sample = {
        "image": IMAGE,
        "instance_mask": PLANES,
        "instance_bbox": np.float32([[4, 4, 40, 16], [4, 28, 40, 16]]),
        "instance_category": np.uint8([200, 3]),
        "label": 1,
    }
    shown = card(sample, Hints(KINDS, names=class_names(NAMES | {"label": ["day", "night"]})))
    assert tags == [["dog", "cat"]] * 2
    assert shown.notes == {"instance_category": "dog (200), cat (3)", "label": "night (1)"}


def test_vocs_masks_count_their_classes_from_one(tags):
    objects = {"bbox": np.float32([[0.1, 0.1, 0.4, 0.9]]), "label": np.int64([1])}
    sample = {"image": IMAGE, "objects": objects, "segmentation-class": 2 * PLANES[0]}
    shown = card(sample, Hints(KINDS, names=class_names({"labels": ["aeroplane", "bicycle"]})))
    assert tags == [["bicycle"], ["bicycle", "background"]]
    assert shown.notes["objects.label"] == "bicycle (1)"


def test_names_follow_class_ids_into_dense_masks(tags):
    prepare = P.PrepareInstanceMasks(24)
    rename = P.RenameFields({"segmentation_mask": "classes"})
    sample = {"image": IMAGE, "instance_mask": PLANES, "instance_category": np.uint8([200, 3])}
    steps = [T.Map(function, ("instance_mask",), False) for function in (prepare, rename)]
    hints = _hints(steps, class_names(NAMES))
    hints.kinds = dict.fromkeys(["instance_mask", "segmentation_mask"], Kind("planes"))
    shown = card(prepare(sample), hints)
    assert tags == [["dog", "cat"]] * 2 and hints.names["classes"] == {3: "cat", 200: "dog"}
    assert shown.notes["instance_mask"] == "cat (3), dog (200)"
    renumbered = class_names(NAMES | {"instance_class": {"1": "cat", "2": "dog"}})
    assert _hints(steps, renumbered).names["instance_mask"] == {1: "cat", 2: "dog"}


def test_ids_that_may_mean_something_else_get_no_names():
    labels = {"label": ["a", "b"], "other": ["c"]}
    for step in (T.SimpleTransform({"label": abs}, False), T.Map(dict.copy, ("label",), False)):
        assert _hints([step], class_names(labels)).names == {"other": {0: "c"}}
    assert common_entries([labels, labels | {"label": ["b", "a"]}]) == {"other": ["c"]}


def test_names_reach_the_command_and_the_notebook(shapes, tmp_path):
    sample = open_shards(shapes / "val")[0]
    note = card(sample).notes["shape"]
    assert (
        f"{('circle', 'square', 'triangle')[sample['shape'][1] - 1]} ({sample['shape'][1]})" in note
    )
    assert html.escape(note) in sample._repr_html_() == show(sample)._repr_html_()
    cli("preview", shapes / "val", "--count", 1, "--out", tmp_path / "a.html")
    assert html.escape(note) in (tmp_path / "a.html").read_text()
    [shown] = config_cards(["dataset=shapes", "recipe=basic", "dataset.fields=[shape]"], None, 1)
    assert shown.notes["shape"] == note
