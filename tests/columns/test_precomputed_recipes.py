"""With precomputed columns, without them and with stale ones, a recipe gives the same batches."""

import itertools
import random

import pytest

from ocl_data import from_config, precompute, update
from ocl_data.config.compose import recipes_for, shipped
from tests.support.recipes import (
    DATASETS,
    assert_identical,
    reopened,
    sample_of,
    unread,
    write_dataset,
)

RECIPES = {recipe: dataset for dataset in reversed(DATASETS) for recipe in recipes_for(dataset)} | {
    "basic": "shapes",
    "basic_episodes": "videos",
}
PICTURES = {"image", "video", "video.mp4"}
MASKS = {"mask", "instance_mask", "panoptic_mask", "segmentation-instance", "segmentations"}
MASKS |= {"proposal_ids"}


def test_each_shipped_recipe_has_a_dataset_here():
    assert set(RECIPES) == set(shipped("recipe"))


def small(recipe, size=18):
    """Overrides for few pixels, in a recipe that has such settings."""
    if recipe == "basic_episodes":
        return [f"dataset.image_size={size}", "windows.offsets={video:[-2,0]}", "windows.others=[]"]
    if "clevrer" in recipe and "masks" not in recipe:
        return [f"dataset.image_size={size}"]
    if RECIPES[recipe] in ("cater", "shapes", "multi_dsprites", "objects_room", "tetrominoes"):
        return []
    return [f"dataset.image_size={size}", f"dataset.mask_size={size + 3}"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(RECIPES))
def test_a_shipped_recipe_reads_no_picture_or_mask_and_gives_the_same(tmp_path, capsys, recipe):
    overrides = write_dataset(RECIPES[recipe], tmp_path)
    sizes = "dataset.batch_size=1", "dataset.num_workers=0", *small(recipe)
    data = from_config(*overrides, f"recipe={recipe}", *sizes)
    assert precompute(data) and "could not" not in capsys.readouterr().err
    plain, fast = reopened(data, False), reopened(data)
    for split in "train", "val":
        read = plain._open(split).inputs[0].source.known_fields()
        [replaced] = unread(fast, split)
        assert read & (PICTURES | MASKS if split == "val" else PICTURES) <= replaced
        wanted, got = (list(getattr(one, f"{split}_dataloader")()) for one in (plain, fast))
        assert_identical(got, wanted)


def drawn_overrides(rng, recipe):
    overrides = small(recipe, rng.choice([12, 24, 40]))
    overrides += [f"dataset.batch_size={rng.choice([1, 2])}", "dataset.eval_batch_size=1"]
    overrides += [
        f"dataset.seed={rng.randrange(99)}",
        f"dataset.num_workers={rng.choice([0, 0, 2])}",
    ]
    overrides.append(f"dataset.shuffle={rng.choice(['global', 'window'])}")
    if recipe == "spot_coco":
        settings = {
            "crop": ["center", "random", "random_resized"],
            "crop_first": ["null", "square", 22],
            "interpolation": ["bilinear", "bicubic"],
            "offset": ["even", "floor"],
            "long_side": ["floor", "round"],
            **{name: [True, False] for name in ("antialias", "flip", "flip_first", "normalize")},
        }
        chosen = ",".join(f"{name}:{rng.choice(values)}" for name, values in settings.items())
        overrides.append(f"++dataset.train_transforms.pixels.transforms.image={{{chosen}}}")
    if recipe == "basic_video":
        overrides += [f"clips.n_frames={rng.choice([2, 5])}", f"clips.stride={rng.choice([1, 2])}"]
        overrides += ["clips.short=pad", f"clips.per_video={rng.choice([1, 3])}"]
    if recipe.startswith(("spot", "videosaur", "slotcontrast", "ocb")):
        overrides.append(f"evaluation.planes={rng.choice(['null', 7])}")
    return overrides


def run(data, stop, state=None):
    """Two epochs' batches, the state after each of the first `stop`, and the validation batches."""
    loader, batches, states = data.train_dataloader(), [], []
    if state:
        loader.load_state_dict(state)
    for batch in itertools.chain.from_iterable([loader] * (2 - (state["epoch"] if state else 0))):
        batches.append(batch)
        states.append(loader.state_dict())
    return batches, states[:stop], [] if state else list(data.val_dataloader())


@pytest.mark.parametrize("seed", range(6))
def test_drawn_runs_are_equal_and_resume_with_without_and_with_a_stale_column(tmp_path, seed):
    rng = random.Random(seed)
    others = sorted(set(RECIPES) - {"clip_coco"})
    recipe = ["spot_coco", "basic_video", "spot_coco", *rng.sample(others, 3)][seed % 6]
    dataset = RECIPES[recipe]
    overrides = write_dataset(dataset, tmp_path, 6)
    data = from_config(*overrides, f"recipe={recipe}", *drawn_overrides(rng, recipe))
    stop = rng.randint(1, 3)

    def check(wanted, is_used):
        fast = reopened(data)
        assert any(unread(fast, "train")) == is_used
        batches, states, val = run(fast, stop)
        assert_identical(batches + val, wanted[0] + wanted[2])
        assert states == wanted[1]
        resumed, *_ = run(reopened(data), 0, wanted[1][-1])
        assert_identical(resumed, wanted[0][len(states) :])

    before = run(reopened(data), stop)
    precompute(data)
    check(before, True)
    update(tmp_path, [sample_of(dataset, number, seed=1) for number in (1, 4, 6)])
    after = run(reopened(data, False), stop)
    check(after, False)
    precompute(data)
    check(after, True)
