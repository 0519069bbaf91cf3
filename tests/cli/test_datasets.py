"""`ocl-data datasets`, the recipes that it names, and looking at `dummy_dataset`."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from hydra_plugins.ocl_data_configs import CONFIGS
from ocl_data import from_config
from ocl_data.config.compose import recipes_for, shipped
from tests.cli.test_without_torch import NO_TORCH
from tests.convert.test_published import PUBLISHED, mirror  # noqa: F401
from tests.support.data import cli, convert, python

# Not cater6: its filter leaves none of the few training videos in the test data.
VARIANTS = ["clevr5", "clevr6", "cater", "movi_c_image"]
VARIANTS += [f"movi_{level}" for level in "abdef"]


def test_sizes_access_and_converted_splits(shapes):
    found = {one["name"]: one for one in json.loads(cli("datasets", "--json").stdout)}
    assert found["shapes"]["converted"] == ["train", "val"] and not found["coco"]["converted"]
    assert found["shapes"]["download_bytes"] == 0
    assert found["voc2007"]["download_bytes"] == 460032000 + 451020800
    assert found["voc2012"]["known_bytes"] == 1999639040 + 1850626560
    assert all(found[name]["download_bytes"] is None for name in ("voc2012", "movi_c", "clevr"))
    assert found["ytvis2021"]["login"] and not found["coco"]["by_hand"]
    for name in ("movi_solid", "movi_tex", "hq_ytvis", "ovis"):
        assert found[name]["by_hand"] and found[name]["download_bytes"] is None
        assert found[name]["login"] == (name == "hq_ytvis")
    assert "spot_voc" in found["voc2012_trainaug"]["recipes"]
    assert "Did you mean 'coco'" in cli("datasets", "cocoo", ok=False).output


def test_it_needs_no_torch():
    program = "from ocl_data.cli import main\nmain(['datasets', 'voc2012'], standalone_mode=False)"
    result = python("-c", program + NO_TORCH)
    assert result.returncode == 0 and "over 3.9 GB" in result.stdout, result.stderr
    assert "voc2012: basic_image" in result.stdout


def test_every_dataset_names_its_recipes_and_every_recipe_is_named():
    for name in shipped("dataset"):
        lines = Path(CONFIGS, "dataset", f"{name}.yaml").read_text().splitlines()
        assert lines[1].startswith("# Recipes: "), name
    named = {recipe for name in shipped("dataset") for recipe in recipes_for(name)}
    assert named == set(shipped("recipe"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PUBLISHED, *VARIANTS, "shapes"])
def test_the_named_recipes_give_a_batch(mirror, tmp_path, monkeypatch, name):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "prefix"))
    convert(name, **({"samples": 16} if name == "shapes" else {"mirror": mirror.url}), partial=True)
    split = PUBLISHED[name][1] if name in PUBLISHED else "train"
    settings = f"dataset={name}", "dataset.batch_size=1", "dataset.num_workers=0"
    uncaptioned = {"clip_coco"} if name == "coco2014_20k" else set()  # As the test data is.
    for recipe in sorted(set(recipes_for(name)) - uncaptioned):
        short = ["clips.short=pad"] if recipe == "davis_unsupervised" else []  # It has two frames.
        loader = getattr(
            from_config(*settings, f"recipe={recipe}", *short), f"{split}_dataloader"
        )()
        batch = next(iter(loader))
        pixels = batch["image" if "image" in batch else "video"]
        assert pixels.dtype == torch.float32 and pixels.std() > 0, recipe


def test_info_and_preview_of_the_dummy_dataset(tmp_path):
    dummy = ["dataset=dummy_dataset"]
    assert "Random data: 13 samples, 4 batches" in cli("info", *dummy).output
    assert "8 sample(s)" in cli("preview", *dummy, "--out", tmp_path / "a.html").output
    dummy += ["+dataset.data_shapes.image=[8,8,3]", "+dataset.data_types.image=image"]
    found = json.loads(cli("info", *dummy, "recipe=basic_image", "--json").stdout)
    assert found["val"]["batch"]["image"] == {"dtype": "float32", "shape": [4, 3, 128, 128]}
    assert "3 sample(s)" in cli("preview", *dummy, "--count", 3, "--out", tmp_path / "a.png").output
    assert len(Image.open(tmp_path / "a.png").getcolors(1 << 24)) > 3 * 60
    assert "Did you mean 'val'" in cli("info", *dummy, "--split", "vall", ok=False).output
