"""A paper's name needs pictures that show what its masks show."""

import pytest

from ocl_data import evaluate
from ocl_data.config.protocols import _shipped, name_protocol
from ocl_data.errors import ConfigError
from ocl_data.metrics import PROTOCOLS
from tests.evaluation.scenes import QUICK, by_colour, write_datasets

SQUARE, WHOLE, CLEVR = "cut to the central square", "whole", "cut to the central 192x192"


def named(protocol, **picture):
    """What a batch is called whose masks are the paper's."""
    picture = {"_target_": "ocl_data.preprocessing.PrepareImage", "size": 64} | picture
    return name_protocol({"protocol": protocol}, _shipped(protocol)[0], picture)({})["protocol"]


@pytest.mark.parametrize(
    ("protocol", "picture", "problem"),
    [
        ("spot_coco", {"crop": "center"}, None),
        ("spot_coco", {"crop_first": "square", "size": [64, 64]}, None),
        ("spot_coco", {"_target_": "mine.Pixels", "flip": True}, None),
        ("spot_coco", {"crop": "center", "size": [64, 64]}, WHOLE),
        ("spot_coco", {}, WHOLE),
        ("spot_coco", {"crop": "center", "flip": True}, "flipped"),
        ("spot_coco", {"crop": "random"}, "cropped at random"),
        ("spot_coco", {"crop": "center", "crop_first": 192}, CLEVR),
        ("videosaur_movi", {"crop": "center"}, None),
        ("videosaur_movi", {"size": [64, 64]}, None),
    ],
)
def test_only_the_view_of_the_masks_keeps_the_name(protocol, picture, problem):
    name = named(protocol, **picture)
    assert f"pictures that are {problem}" in name if problem else name == protocol


def test_a_squeezed_picture_is_not_scored_against_cropped_masks(tmp_path, monkeypatch):
    write_datasets(tmp_path, 2)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    with pytest.raises(ConfigError, match=f"`image_size`.*masks that are {SQUARE}"):
        evaluate(by_colour, "spot_coco", [QUICK[0], "dataset.image_size=[16,16]"])


@pytest.mark.slow
@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_recipe_tells_what_its_pictures_show(name):
    is_whole = name.endswith("movi") or name.startswith("davis")
    assert _shipped(name)[1] == (WHOLE if is_whole else CLEVR if "clevr" in name else SQUARE)
