"""The protocols of OCLF, ClevrTex and DAVIS: recorded scores, corners, and what is refused."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment

from ocl_data import from_config, write_shards
from ocl_data.config.compose import recipes_for
from ocl_data.errors import ConfigError
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery
from tests.support.data import cli, picture

NAMES = ["dinosaur_coco", "dinosaur_voc", "dinosaur_movi", "slot_attention_clevr"]
NAMES += ["clevrtex", "davis_unsupervised"]
STEPS = "dataset.eval_transforms"


def load(name, *overrides, dataset=None):
    dataset = dataset or PROTOCOLS[name].dataset
    return from_config(f"dataset={dataset}", f"recipe={name}", "dataset.num_workers=0", *overrides)


def scored(protocol, slots, batch):
    metric = ObjectDiscovery(protocol)
    metric.update(slots, batch)
    return {name: value.item() for name, value in metric.compute().items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_samples_scores_equal_the_papers(shared, tmp_path, monkeypatch, name):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    expected = json.loads((shared / "more-scores" / name / "expected.json").read_text())
    source, _, raw, *rest = expected["convert"]
    options = "--out", tmp_path, "--no-download", "--workers", 0
    cli("convert", source, "--raw", shared / raw, *rest, *options)
    split = ["dataset.val_shards=${dataset.train_shards}"] if "split" in expected else []
    data = load(name, *split, "dataset.eval_batch_size=1", dataset=expected["dataset"])
    metric = ObjectDiscovery(name, per_sample=True)
    with np.load(shared / "more-scores" / name / "slots.npz") as slots:
        for batch in data.val_dataloader():
            if (key := batch["__key__"][0]) in expected["keys"]:
                metric.update(torch.tensor(slots[key]).float()[None], batch)
    assert list(metric.per_sample) == sorted(expected["keys"])
    for key, found in metric.per_sample.items():
        scores = {n: math.nan if v is None else v for n, v in expected["per_sample"][key].items()}
        assert found == pytest.approx(scores, abs=1e-6, nan_ok=True), key
    found = {n: v.item() for n, v in metric.compute().items()}
    assert found == pytest.approx(expected["scores"], abs=1e-6)


def test_each_protocol_names_a_dataset_that_lists_it():
    for name, protocol in PROTOCOLS.items():
        assert name in recipes_for(protocol.dataset), name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("protocols"), np.random.default_rng(0)

    def ids(high, *shape):
        return rng.integers(0, high, (*shape, 1), np.uint8)

    coco = {"image.jpg": picture(30, 40), "instance_mask": ids(2, 2, 30, 40)}
    coco["instance_category"] = np.array([3, 5])
    voc = dict.fromkeys(["segmentation-instance", "segmentation-class"], ids(3, 30, 40))
    scene = {"image.png": picture(240, 320, "PNG"), "mask": ids(4, 240, 320)}
    planes = (scene["mask"] == np.arange(5).reshape(-1, 1, 1, 1)) * np.uint8(255)
    videos = [
        {"video": ids(256, n, 16, 24).repeat(3, -1), "segmentations": ids(3, n, 16, 24)}
        for n in (4, 5)
    ]
    splits = {
        "coco2017/val": [coco, {"image.jpg": picture()}],
        "coco2017/val_nocrowd": [coco],
        "voc2012/val": [voc | {"image.jpg": picture(30, 40)}],
        "clevrtex/val": [scene],
        "clevr_with_masks/val": [scene | {"mask": planes}],
        "movi_c/val": [{name: value[:, :, :16] for name, value in videos[0].items()}],
        "davis_unsupervised/val": videos,
        "davis_unsupervised/train": videos,
    }
    for folder, samples in splits.items():
        write_shards(samples, root / folder, frame_fields=videos[0].keys() & samples[0].keys())
    return root


@pytest.fixture
def first_batch(root, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(root))
    return lambda *args, **options: next(iter(load(*args, **options).val_dataloader()))


def one_slot(name, batch):
    mask = batch[PROTOCOLS[name].instances]
    return torch.ones(*mask.shape[: 1 + PROTOCOLS[name].video], 1, *mask.shape[-2:])


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("dinosaur_coco", "dataset.mask_size=[224,224]"),
        ("dinosaur_coco", "dataset.image_size=112"),
        ("dinosaur_coco", "dataset.val_shards=${oc.env:DATASET_PREFIX}/coco2017/val_nocrowd"),
        (
            "dinosaur_voc",
            f"+{STEPS}={{02a_format_consistency:"
            "{transforms:{segmentation-instance:{max_instances:2}}}}",
        ),
        ("dinosaur_movi", f"{STEPS}={{02_sample_frames:{{n_slices_per_input:1}}}}"),
        (
            "dinosaur_movi",
            f"{STEPS}={{00_2_adapt_mask_format:"
            "{transforms:{mask:{ignore_typical_background:true}}}}",
        ),
        (
            "slot_attention_clevr",
            f"{STEPS}={{03_preprocessing:{{transforms:{{mask:{{crop_first:240}}}}}}}}",
        ),
        ("clevrtex", f"{STEPS}.masks.transforms.mask.crop_first=240"),
        ("davis_unsupervised", f"+{STEPS}.masks.transforms.segmentations.size=8"),
        ("davis_unsupervised", f"+{STEPS}.pixels.transforms.video.crop=center"),
    ],
)
def test_other_masks_are_refused(first_batch, name, override):
    batch = first_batch(name, override)
    reasons = r"other rules|masks that are whole|mask_size=224|without crowds|of the kind"
    with pytest.raises(ConfigError, match=reasons):
        scored(name, one_slot(name, batch), batch)
    scored(replace(PROTOCOLS[name], recipe=None, size=None), one_slot(name, batch), batch)


@pytest.mark.parametrize("name", NAMES)
def test_the_pixels_are_free(first_batch, name):
    size = [f"dataset.mask_size={PROTOCOLS[name].size}"] if PROTOCOLS[name].size else []
    batch = first_batch(name, "dataset.image_size=16", *size)
    assert set(batch["protocol"]) == {name}
    assert all(0 <= score <= 1 for score in scored(name, one_slot(name, batch), batch).values())


def test_planes_without_a_kind_are_read_as_the_protocol_says(first_batch):
    batch = first_batch(name := "slot_attention_clevr")
    slots, wanted = batch["mask"].flip(1), {"fg_ari": 1, "mbo": 1}
    assert scored(name, slots, batch) == wanted
    del batch["__kinds__"]
    assert scored(name, slots, batch) == wanted
    with pytest.raises(ConfigError, match="lie in no plane"):
        scored(name, slots, batch | {"mask": batch["mask"][:, 1:]})


def test_davis_videos_of_unequal_lengths_can_share_a_batch(first_batch):
    name, small = "davis_unsupervised", "dataset.image_size=16"
    both = first_batch(name, small, "dataset.eval_batch_size=2")
    slots = torch.rand(2, 5, 3, 4, 6, generator=torch.Generator().manual_seed(0))
    data, alone = load(name, small, "dataset.batch_size=2"), ObjectDiscovery(name)
    for row, batch in enumerate(data.val_dataloader()):
        alone.update(slots[row : row + 1, : 4 + row], batch)
    assert scored(name, slots, both) == {n: v.item() for n, v in alone.compute().items()}
    assert next(iter(data.train_dataloader()))["video"].shape == (2, 4, 3, 16, 16)


def test_clevrtex_gives_pillows_pixels_and_masks(first_batch):
    batch = first_batch("clevrtex")
    stored = next(iter(from_config("dataset=clevrtex", "dataset.fields=null").val_data_iterator()))
    image, mask = (Image.fromarray(stored[n][24:216, 64:256].squeeze()) for n in ("image", "mask"))
    pixels = np.array(image.resize((128, 128), Image.Resampling.BILINEAR))
    assert abs(batch["image"][0].permute(1, 2, 0).numpy() * 255 - pixels).max() < 1.001
    assert np.array_equal(batch["mask"][0], mask.resize((128, 128), Image.Resampling.NEAREST))
    with pytest.raises(ConfigError, match="dataset=clevrtex"):
        first_batch("clevrtex", "dataset.val_shards=${oc.env:DATASET_PREFIX}/clevr_with_masks/val")


def plain_clevrtex_miou(truth, best, slots):
    numbers = torch.arange(max(int(truth.max()) + 1, slots))[:, None]
    true, found = (truth.flatten() == numbers)[:, None], best.flatten() == numbers
    iou = ((true & found).sum(-1) / (true | found).sum(-1)).nan_to_num()
    rows, columns = linear_sum_assignment(iou, maximize=True)
    return float(iou[rows, columns].sum() / (true[rows, 0].any(1) | found[columns].any(1)).sum())


def test_clevrtex_pairs_with_padding_and_counts_surplus_slots():
    """On so few pixels, many pairs have no overlap, and many ids and slots no pixel."""
    protocol, generator = replace(PROTOCOLS["clevrtex"], size=None), torch.Generator()
    for slots in (1, 3, 7, 12):
        truth = torch.randint(0, 8, (60, 3, 3), generator=generator.manual_seed(slots))
        truth //= torch.arange(1, 61).view(-1, 1, 1) % 8 + 1
        best = torch.randint(0, slots, truth.shape, generator=generator)
        batch = {"mask": truth, "protocol": ["clevrtex"], "__key__": list(map(str, range(60)))}
        metric = ObjectDiscovery(protocol, per_sample=True)
        metric.update((best[:, None] == torch.arange(slots).view(-1, 1, 1)).float(), batch)
        for key, found in metric.per_sample.items():
            wanted = plain_clevrtex_miou(truth[int(key)], best[int(key)], slots)
            assert found["miou"] == pytest.approx(wanted, abs=1e-6), (slots, key)
            assert truth[int(key)].any() or found["fg_ari"] == 1
