"""The papers' resizes, crops and flips against Pillow, torchvision and OpenCV themselves."""

import cv2
import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import interpolate
from torchvision import transforms as tv
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from ocl_data import preprocessing as P
from ocl_data.config.compose import compose
from ocl_data.errors import ConfigError
from ocl_data.preprocessing import geometry
from tests.support.data import assert_same

BICUBIC = tv.InterpolationMode.BICUBIC
FLIP, CC, RC = tv.RandomHorizontalFlip(), tv.CenterCrop, tv.RandomCrop
IMAGENET = tv.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
NEAREST = {
    "pillow": lambda ids, h, w: np.asarray(Image.fromarray(ids).resize((w, h), Image.NEAREST)),
    "opencv": lambda ids, h, w: cv2.resize(ids, (w, h), interpolation=cv2.INTER_NEAREST),
    "exact": lambda ids, h, w: interpolate(
        torch.tensor(ids)[None, None], (h, w), mode="nearest-exact"
    )[0, 0].numpy(),
}


@pytest.mark.parametrize("kind", NEAREST)
def test_nearest_picks_the_librarys_pixels(kind):
    for source, target in np.random.default_rng(0).integers(1, 1400, (1000, 2)).tolist():
        ramp, ours = np.arange(source, dtype=np.float32), geometry.NEAREST[kind](source, target)
        assert (NEAREST[kind](ramp[None], 1, target)[0] == ours).all(), (source, target)
        assert (NEAREST[kind](ramp[:, None], target, 1)[:, 0] == ours).all(), (source, target)


def middle(array, side, offset):
    surplus = np.subtract(array.shape[:2], side) / 2
    top, left = (np.round if offset == "even" else np.floor)(surplus).astype(int)
    return array[top : top + side, left : left + side]


@settings(max_examples=150)
@given(
    st.builds(
        P.MaskGrid,
        st.integers(1, 50),
        st.sampled_from(list(NEAREST)),
        st.sampled_from([None, "square"]),
        st.sampled_from(["even", "floor"]),
        st.sampled_from(["floor", "round"]),
    ),
    st.sampled_from(["first", "last", "highest_class"]),
    st.booleans(),
    st.integers(0, 1 << 30),
)
def test_painting_the_picked_pixels_equals_painting_first(grid, overlap, crowds, seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(0, 6) if rng.random() < 0.85 else rng.choice([52, 53, 105, 255, 256, 400])
    height, width = rng.integers(1, 70, 2).tolist()
    planes = (rng.random((count, height, width)) < rng.random((count, 1, 1)) ** 4).astype("u1")
    category, crowd = rng.integers(1, 4, count, "u1"), rng.random(count) < 0.3
    forms = [planes, planes * 255, planes > 0, planes.astype("i2") * 257 - 1, planes / 2]
    fields = {"mask": forms[rng.integers(5)][..., None], "category": category, "iscrowd": crowd}
    kind = torch.from_numpy if rng.random() < 0.3 else np.asarray
    sample = {f"instance_{name}": kind(value) for name, value in fields.items()}
    step = P.PrepareCocoMasks(grid, crowds, overlap, planes=int(count) + 1)
    ours = step(sample | {"image": np.zeros((height, width, 3))})

    def plainly(full):
        if grid.crop_first:
            full = middle(full, min(height, width), grid.offset)
        short = min(full.shape)
        size = [n * grid.size // short for n in full.shape]
        if grid.long_side == "round":
            size = [round(n * (grid.size / short)) for n in full.shape]
        picked = NEAREST[grid.nearest](full.astype("f4"), *size).astype(full.dtype)
        return middle(picked, grid.size, grid.offset)

    planes, category = planes[crowds | ~crowd], category[crowds | ~crowd]
    ids = np.zeros((height, width), "u1" if len(planes) < 256 else "i4")
    classes = np.zeros((height, width), "u1")
    for number, plane in enumerate(planes):
        wins = {"first": ids == 0, "last": True, "highest_class": classes <= category[number]}
        won = (plane > 0) & wins[overlap]
        ids[won], classes[won] = number + 1, category[number]
        assert_same(ours["instance_planes"][number].numpy(), plainly(plane) > 0)
    assert not ours["instance_planes"][len(planes) :].any()
    assert_same(ours["instance_mask"].numpy(), plainly(ids))
    assert_same(ours["class_mask"].numpy(), plainly(classes))
    assert_same(ours["ignore_mask"].numpy(), plainly(planes.sum(0) > 1) > 0)


def as_uint8(image):
    return torch.tensor(image).permute(2, 0, 1)


def ocb_crop(image):
    share = min(image.shape[1:]) ** 2 / image[0].numel()
    return tv.RandomResizedCrop(256, (0.75 * share, share), antialias=True)(image)


def ocb_square(image):
    return as_uint8(middle(image, min(image.shape[:2]), "floor"))


def slotdiffusion(image):
    image = np.asarray(image)
    size = [round(side * (224 / min(image.shape[:2]))) for side in image.shape[1::-1]]
    return F.to_tensor(middle(cv2.resize(image, size), 224, "floor")) * 2 - 1


def cubic(image):
    return F.resize(image, 224, BICUBIC, antialias=False).clamp(0, 1)


def square(image):
    return F.center_crop(image, min(image.shape[1:]))


SPOT, FROM_PIL = [Image.fromarray, tv.Resize(224)], [F.to_tensor, IMAGENET]
CTRLO, FROM_UINT8 = [as_uint8, v2.Resize(224, BICUBIC)], [lambda image: image / 255, IMAGENET]
CHAINS = {
    ("spot_coco", "train"): [*SPOT, CC(224), FLIP, *FROM_PIL],
    ("spot_coco", "eval"): [*SPOT, CC(224), *FROM_PIL],
    ("spot_voc", "train"): [*SPOT, RC(224), FLIP, *FROM_PIL],
    ("spot_voc", "eval"): [*SPOT, CC(224), *FROM_PIL],
    ("dinosaur_coco_320", "train"): [F.to_tensor, cubic, CC(224), FLIP, IMAGENET],
    ("dinosaur_coco_320", "eval"): [F.to_tensor, cubic, CC(224), IMAGENET],
    ("videosaur_coco", "train"): [F.to_tensor, cubic, RC(224), IMAGENET, FLIP],
    ("videosaur_coco", "eval"): [F.to_tensor, square, cubic, IMAGENET],
    ("slotdiffusion_coco", "train"): [Image.fromarray, FLIP, slotdiffusion],
    ("slotdiffusion_coco", "eval"): [slotdiffusion],
    ("ocb_coco", "train"): [as_uint8, ocb_crop, FLIP, *FROM_UINT8],
    ("ocb_coco", "eval"): [ocb_square, tv.Resize(256), *FROM_UINT8],
    ("ctrlo_coco_panoptic", "train"): [*CTRLO, RC(224), FLIP, *FROM_UINT8],
    ("ctrlo_coco_panoptic", "eval"): [*CTRLO, CC(224), *FROM_UINT8],
}


@pytest.mark.parametrize(("recipe", "split"), CHAINS)
def test_a_recipes_pixels_are_the_plain_chains_with_the_same_draws(recipe, split):
    config = compose("dataset=base", f"recipe={recipe}").dataset[f"{split}_transforms"]
    ours, rng = instantiate(config.pixels.transforms.image), np.random.default_rng(0)
    level = 1 / 255 / (0.5 if "slotdiffusion" in recipe else 0.224) + 1e-5
    for seed, shape in enumerate([(224, 224), (427, 640), *rng.integers(100, 500, (8, 2))]):
        image, results = rng.integers(0, 256, (*shape, 3), np.uint8), []
        for chain in (ours, tv.Compose(CHAINS[recipe, split])):
            torch.manual_seed(seed)
            results.append((chain(image), torch.rand(1).item()))
        assert_same(*results, level)


@pytest.mark.parametrize("channels", [1, 3])
def test_antialiasing_treats_a_read_only_clip_frame_by_frame(channels):
    clip = np.random.default_rng(0).integers(0, 256, (3, 41, 58, channels), np.uint8)
    clip.flags.writeable = False
    step = P.PrepareImage(16, "bicubic", crop_first="square", antialias=True)
    assert_same(step(clip), torch.stack([step(frame) for frame in clip]))


@pytest.mark.parametrize("name", ["crop_first", "offset", "long_side", "scale_of", "nearest"])
def test_an_unknown_choice_is_refused(name):
    with pytest.raises(ConfigError, match=f"`{name}` is one of"):
        (P.MaskGrid if name == "nearest" else P.PrepareImage)(8, **{name: "other"})


def test_objects_that_were_removed_from_one_field_only_are_an_error():
    sample = {"image": np.zeros((4, 4, 3)), "instance_mask": np.zeros((2, 4, 4, 1), "u1")}
    with pytest.raises(ConfigError, match="2 planes, but 'instance_iscrowd' has 3"):
        P.PrepareCocoMasks()(sample | {"instance_iscrowd": np.zeros(3, bool)})


class Window(P.MaskGrid):
    def __init__(self, columns):
        super().__init__(2)
        self.columns = columns

    def positions(self, shape):
        return np.arange(2), np.array(self.columns)


def test_a_subclass_of_the_grid_picks_its_own_pixels():
    planes = np.eye(4, dtype=np.uint8)[:, None, :, None].repeat(2, 1)
    sample = {"image": np.zeros((2, 4, 3)), "instance_mask": planes}

    def first_row(columns):
        step = P.PrepareCocoMasks(Window(columns), crowds=True, classes=None)
        return step(sample)["instance_mask"][0].tolist()

    assert (first_row([0, 1]), first_row([2, 3])) == ([1, 2], [3, 4])
    with pytest.raises(ConfigError, match="must ascend"):
        first_row([1, 0])
