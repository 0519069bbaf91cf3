"""Each of the papers' recipes against the plain torchvision chain that OCLF runs."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, one_hot
from torchvision import transforms as tv

from ocl_data import from_config, open_shards, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.config.compose import shipped
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.metrics import PROTOCOLS
from tests.support.data import assert_same, picture
from tests.test_oclf_faults import mp4

BICUBIC = tv.InterpolationMode.BICUBIC
CC, RC, FLIP = tv.CenterCrop, tv.RandomCrop, tv.RandomHorizontalFlip()
IN = tv.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
HALF = tv.Normalize([0.5] * 3, [0.5] * 3)
CLIP = tv.Normalize([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])


def clamp(image):
    return image.clamp(0, 1)


def cub(size):
    return tv.Compose([tv.Resize(size, BICUBIC, antialias=False), clamp])


def lin(size):
    return tv.Resize(size, antialias=False)


def near(size):
    def resize(mask):
        sides = mask.shape[-2:]
        target = size if isinstance(size, list) else [int(size * n / min(sides)) for n in sides]
        return interpolate(mask[None].float(), target, mode="nearest-exact")[0].to(mask.dtype)

    return resize


def multi(mask):
    return (
        one_hot(torch.from_numpy(mask[..., 0].argmax(-3)), mask.shape[-4]).movedim(-1, -3).float()
    )


def simple(**chains):
    return T.SimpleTransform({name: tv.Compose(steps) for name, steps in chains.items()}, False)


def coco(size, already_dense=False):
    first = [] if already_dense else [P.InstanceMasksToDenseMasks()]
    both = ["instance_mask", "segmentation_mask"]
    dense = [*first, P.AddSegmentationMaskFromInstanceMask(), P.AddEmptyMasks(both)]
    prepare = tv.Compose([*dense, P.DropEntries(["instance_category"])])
    crop = [] if isinstance(size, list) else [CC(size)]
    chains = {name: [P.DenseMaskToTensor(), near(size), *crop] for name in both}
    return [
        T.Map(prepare, ["image", "instance_mask", "instance_category"], False),
        simple(**chains),
    ]


def voc(size):
    rename = P.RenameFields({"segmentation-instance": "instance_mask"})
    dense = T.Map(
        tv.Compose([P.VOCInstanceMasksToDenseMasks(), rename]), ["segmentation-class"], False
    )
    return [
        simple(**{"segmentation-instance": [P.IntegerToOneHotMask()]}),
        dense,
        *coco(size, True),
        simple(ignore_mask=[P.DenseMaskToTensor(), near(size), CC(size), torch.Tensor.bool]),
    ]


def plain(dataset, image, masks=(), both=(), eval_image=None):
    """The evaluation chain is the training one with a centre crop and without the flip."""
    fixed = [CC(step.size) if isinstance(step, RC) else step for step in image if step is not FLIP]
    train = [*both, simple(image=[tv.ToTensor(), *image])]
    return dataset, train, [*masks, *both, simple(image=[tv.ToTensor(), *(eval_image or fixed)])]


CLEVR = [simple(mask=[P.MaskToTensor(), CC(192), near(128)])]
MULTI = [simple(mask=[multi, near(128)])]
FLOW = [simple(backward_flow=[P.FlowToTensor(), lin(128)])]
TARGET = [
    T.DuplicateFields({"image": "target"}, False),
    simple(target=[tv.ToTensor(), cub(128), CC(128), HALF]),
]
CAPTION = [
    simple(caption=[P.RandomSample()]),
    T.DuplicateFields({"caption": "caption_str"}, False),
    simple(caption=[lambda text: P.TokenizeText()(text)]),
]
N_SLOTS = [T.Map(lambda sample: sample | {"n_slots": 2}, [], False)]
RANDOM_RESIZED = tv.RandomResizedCrop(224, (0.9, 1), interpolation=BICUBIC, antialias=False)


def savi_clevrer(size):
    options = {
        "fields": ["video.mp4"],
        "stride": 2,
        "video_reader_kwargs": {"height": size, "width": size},
    }
    scale = T.SimpleTransform({"video": lambda video: video.permute(0, 1, 4, 2, 3) / 255}, True)
    return (
        "clevrer",
        [T.DecodeRandomStridedWindow(6, **options), scale],
        [T.VideoDecoder(**options), scale],
    )


RECIPES = {
    "slot_attention_clevr": plain("clevr", [CC(192), lin(128), HALF], CLEVR),
    "slate_clevr": plain("clevr6", [CC(192), lin(128), HALF], CLEVR),
    "slot_masking_clevr": plain("clevr", [CC(192), lin(128), HALF], CLEVR, N_SLOTS),
    "occluded_slot_attention_clevr": plain("clevr6", [CC(192), lin(128)], CLEVR),
    "slot_attention_cater": plain("cater6_image", [lin(128), HALF], MULTI),
    "slot_attention_movi": plain("movi_c_image", [lin(128), HALF], MULTI),
    "slate_movi": plain("movi_c_image", [lin(128), HALF], MULTI),
    "slot_attention_movi_flow": plain("movi_c_image", [lin(128), HALF], MULTI, FLOW),
    "slot_attention_coco": plain("coco", [lin(128), RC(128), FLIP, HALF], coco(128)),
    "slate_coco": plain("coco", [lin(128), CC(128), FLIP, HALF], coco(128)),
    "slot_attention_voc": plain("voc2007", [lin(128), RC(128), FLIP, HALF], voc(128)),
    "slate_voc": plain("voc2007", [lin(128), RC(128), FLIP, HALF], voc(128)),
    "dinosaur_coco": plain("coco", [cub(224), CC(224), FLIP, IN], coco(224)),
    "dinosaur_coco_randcrop": plain("coco", [cub(224), RC(224), FLIP, IN], coco(224)),
    "dinosaur_coco_origres": plain("coco", [cub([224, 224]), FLIP, IN], coco([224, 224])),
    "dinosaur_coco_imagenet_vit": plain("coco", [cub(224), RC(224), FLIP, HALF], coco(224)),
    "dinosaur_voc": plain("voc2007", [cub(224), RC(224), FLIP, IN], voc(224)),
    "dinosaur_movi": plain("movi_c_image", [cub(224), IN], MULTI),
    "feature_reconstruction_coco": plain("coco", [cub(224), CC(224), IN], coco(224)),
    "feature_reconstruction_coco_resnet": plain("coco", [cub(128), CC(128), IN], coco(128)),
    "image_reconstruction_coco": plain("coco", [cub(224), CC(224), IN], coco(128), TARGET),
    "clip_coco": plain(
        "coco", [RANDOM_RESIZED, clamp, CLIP], (), CAPTION, [cub(224), CC(224), CLIP]
    ),
    "savi_cater": (
        "cater",
        [T.SampleConsecutive(6, ["image"]), simple(image=[P.VideoToTensor()])],
        [simple(image=[P.VideoToTensor()], mask=[multi])],
    ),
    "savi_clevrer": savi_clevrer(64),
    "savi_clevrer_high_res": savi_clevrer(128),
}


def generated():
    """Noise, on which interpolation differs most."""
    rng = np.random.default_rng(0)

    def ints(high, *shape, dtype=np.uint8):
        return rng.integers(0, high, shape, dtype)

    for n, size in enumerate([(427, 640), (500, 375), (150, 211), (224, 224)]):
        image, ids = {"image.jpg": picture(*size, seed=n)}, ints(3, *size, 1)
        objects = {"instance_mask": ints(2, n, *size, 1), "instance_category": 1 + ints(90, n)}
        yield (
            "coco2017",
            image | {"caption": ["a cat", "a dog", "two birds"]} | (objects if n else {}),
        )
        ids[:3] = 255
        yield (
            "voc2007",
            image
            | {
                "segmentation-instance": ids,
                "segmentation-class": ids | 16 * (ids > 0).view(np.uint8),
            },
        )
        scene = {"image": ints(256, 240, 320, 3), "mask": 255 * ints(2, 11, 240, 320, 1)}
        yield "clevr_with_masks", scene | {"visibility": np.float32(np.arange(11) < 5 + n)}
        video = {"image": ints(256, 13, 64, 64, 3), "mask": 255 * ints(2, 13, 11, 64, 64, 1)}
        positions = np.where(np.arange(11)[:, None] < 4 + n, np.ones((13, 11, 3)), np.inf)
        yield (
            "cater_with_masks",
            video | {"camera_matrix": ints(9, 13, 4, 4), "object_positions": positions},
        )
        video = {"video": ints(256, 9, 48, 48, 3), "segmentations": ints(11, 9, 48, 48, 1)}
        yield "movi_c", video | {"backward_flow": ints(65536, 9, 48, 48, 2, dtype=np.uint16)}
        yield "clevrer", {"__key__": str(4000 + n), "video.mp4": mp4(26)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, samples = tmp_path_factory.mktemp("recipes"), list(generated())
    for folder in dict(samples):
        frames = (
            ["image", "mask"] if "cater" in folder else ["video", "segmentations", "backward_flow"]
        )
        frames = [field for field in frames if field in dict(samples)[folder]]
        for split in ("train", "validation" if folder == "clevrer" else "val"):
            write_shards(
                (s for f, s in samples if f == folder), root / folder / split, frame_fields=frames
            )
    return root


def test_every_papers_recipe_is_covered():
    ours = (
        "basic",
        "shapes",
        "dsprites",
        "objects_room",
        "tetrominoes",
        "clevrtex",
        "resized",
        "features",
    )
    papers = {n for n in shipped("recipe") if not any(word in n for word in ours)}
    assert papers - set(PROTOCOLS) <= set(RECIPES) <= papers  # Protocols have recorded results.


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_the_plain_chains_tensors(root, monkeypatch, recipe):
    monkeypatch.setenv("DATASET_PREFIX", str(root))
    dataset, train, evaluation = RECIPES[recipe]
    settings = [f"dataset={dataset}", "dataset.batch_size=2", "dataset.num_workers=0"]
    ours, base = from_config(*settings, f"recipe={recipe}"), from_config(*settings)
    if "flow" in recipe:
        for step in (base.train_transforms[-1], base.eval_transforms[-1]):
            step.fields += ("backward_flow",)
    theirs = WebdatasetDataModule(
        *(base.train_shards, base.val_shards, None, 2, None),
        *([*base.train_transforms, *train], [*base.eval_transforms, *evaluation], 0),
        use_autopadding=True,
    )
    deviation = 0.224 if "coco" in dataset or "dinosaur" in recipe else 0.5
    for name in ("train_dataloader", "val_dataloader"):
        loader = getattr(ours, name)()
        assert loader.planned and len(loader)
        for got, wanted in zip(loader, getattr(theirs, name)(), strict=True):
            for field in {"image", "target", "video"} & set(wanted):
                own = 0.5 if field == "target" or "slot" in recipe or "vit" in recipe else deviation
                assert_same(got.pop(field), wanted.pop(field), 1 / 255 / own)
            for batch in (got, wanted):  # The plain chain's functions declare no kinds.
                batch.pop("__kinds__", None)
            # So its planes might be frames, and more of its fields count as padded.
            assert got.pop("__shapes__", {}).items() <= wanted.pop("__shapes__", {}).items()
            is_named = recipe in PROTOCOLS and name == "val_dataloader"
            assert set(got.pop("protocol", [])) == ({recipe} if is_named else set())
            assert_same(got, wanted)


def test_dinosaur_on_real_photographs_in_oclfs_own_shard(shared, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(shared / "oclf-shards"))
    wanted = T.Pipe(open_shards(shared / "oclf-shards/coco2017/val"))
    for step in RECIPES["dinosaur_coco"][2]:
        wanted = step(wanted)
    samples = from_config("dataset=coco", "recipe=dinosaur_coco").val_data_iterator()
    for got, plainly in zip(samples, wanted, strict=True):
        for field in ("image", "instance_mask", "segmentation_mask"):
            assert_same(got[field], plainly[field], (field == "image") * 0.52 / 255 / 0.224)
