"""`normalize_on_device` against the usual path, and when CUDA is touched."""

import io
import itertools
import pickle
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

from ocl_data import from_config, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.config.compose import shipped
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.inspect.info import config_info
from ocl_data.inspect.preview import config_cards
from ocl_data.inspect.profile import config_profile
from ocl_data.loading.collate import map_leaves
from tests.config.test_recipes import RECIPES, generated
from tests.support.data import assert_same, picture
from tests.support.training import MODELS, QUIET

NORMALIZE = "normalize_on_device"
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]  # A skip would count as a missing part.
HALF = {"mean": 0.5, "std": 0.5}


def encoded(jpeg, mode="RGB", kind="JPEG", **options):
    Image.open(io.BytesIO(jpeg)).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    kinds = [{}, {"mode": "L"}, {"progressive": True}, {"mode": "CMYK"}, {"kind": "PNG"}, {}]
    samples = [
        {"image.jpg": encoded(picture(40 + 7 * n, 75 - 5 * n, seed=n), **kind), "label": n}
        for n, kind in enumerate(kinds)
    ]
    write_shards(samples, folder := tmp_path_factory.mktemp("photos") / "train")
    return folder


def prepare(field="image", **options):
    return T.SimpleTransform({field: P.PrepareImage(**HALF | options)}, False)


def module(shards, steps, option=None, **options):
    options = {"batch_size": 3, "num_workers": 0} | options | ({option: True} if option else {})
    return WebdatasetDataModule(
        shards, shards, train_transforms=steps, eval_transforms=steps, **options
    )


def finished(made, loader=None, device="cpu", training=True):
    loader = made.train_dataloader() if loader is None else loader
    batches = (made.apply_device_transforms(b, training=training, device=device) for b in loader)
    return [map_leaves(b, lambda v: v.cpu() if torch.is_tensor(v) else v) for b in batches]


def assert_close(got, wanted, error=0):
    assert len(got) == len(wanted) > 0
    for ours, usual in zip(got, wanted, strict=True):
        assert list(ours) == list(usual)
        for name in usual:
            assert_same(ours[name], usual[name], error * (name in ("image", "target")), name)


def test_any_crop_resize_and_flip_gives_the_usual_batch(photos):
    for seed in range(25):
        pick = random.Random(seed).choice
        size = pick([None, 24, 31, 90, [20, 33]])
        step = prepare(
            size=size,
            crop=pick([None, "center", "random", "random_resized"]) if size else None,
            interpolation=pick(["bilinear", "bicubic"]),
            crop_first=pick([None, "square", 35]),
            **{name: pick([True, False]) for name in ("flip", "flip_first", "antialias")},
            offset=pick(["even", "floor"]),
            long_side=pick(["floor", "round"]),
            scale_of=pick(["image", "square"]),
        )
        settings = {"seed": seed, "use_autopadding": True}
        assert_close(*(finished(module(photos, [step], o, **settings)) for o in (NORMALIZE, None)))


@pytest.mark.parametrize("on_batches", [False, True])
def test_padding_is_normalised_only_if_it_came_first(on_batches):
    rng = np.random.default_rng(0)
    videos = [{"video": rng.integers(0, 256, (2 + n, 9 - n, 5 + n % 2, 3), "u1")} for n in range(3)]
    steps = [T.SimpleTransform({"video": P.NormalizeImage(**HALF)}, on_batches)]
    steps.append(T.Map(P.RenameFields({"video": "clip"}), [], True))
    made = [module(videos, steps, o, use_autopadding=True) for o in (NORMALIZE, None)]
    got, wanted = (finished(one, one.val_dataloader(), training=False) for one in made)
    assert_close(got, wanted)
    assert got[0]["clip"][0, -1].unique().tolist() == [-1 if on_batches else 0]


@pytest.mark.parametrize("device", DEVICES)
def test_uint8_leaves_the_workers(photos, device):
    steps = [prepare(size=32, crop="random", flip=True)]
    made = pickle.loads(pickle.dumps(module(photos, steps, NORMALIZE, num_workers=1, timeout=60)))
    loader = made.train_dataloader()
    loader.check_device_transforms = False
    raw = list(loader)
    for batch in raw:
        assert batch["image"].dtype == torch.uint8 and "__unfinished__" in batch
        assert batch["image"].shape == (3, 32, 32, 3)
    assert made.apply_device_transforms(raw[0], device=device)["image"].device.type == device
    got, wanted = finished(made, raw, device), finished(module(photos, steps))
    assert_close(got, wanted, 0 if device == "cpu" else 1e-5)


def test_mixes_renames_copies_named_sets_and_device_steps(photos):
    def made(**options):
        own = {"a": [None, prepare(size=[16, 16])], "b": {"x": prepare(size=16, crop="center")}}
        mix = Mix({name: {"shards": photos, "transforms": own[name]} for name in own}, 9)
        sets = {
            name: {"shards": photos, "transforms": {"0": prepare(size=[8, 9], std=0.8)}}
            for name in own
        }
        later = {
            "1": T.DuplicateFields({"image": "copy"}, False),
            "2": T.Map(P.RenameFields({"copy": "target"}), [], True),
        }
        negate = [T.SimpleTransform({"image": torch.neg}, True)]
        return WebdatasetDataModule(
            mix, sets, None, 3, 4, later, later, 0, device_transforms=negate, **options
        )

    ours, usual = made(normalize_on_device=True), made()
    assert_close(finished(ours), finished(usual))
    assert_close(*(finished(m, m.val_dataloader()["b"]) for m in (ours, usual)))
    assert ours.element_spec("val/a") == usual.element_spec("val/a")
    assert_same(list(ours.val_data_iterator("a")), list(usual.val_data_iterator("a")))


def test_a_position_resumes_with_the_option_switched(photos):
    steps = [prepare(size=24, crop="random", flip=True)]
    for first, second in [(NORMALIZE, None), (None, NORMALIZE)]:
        loader = module(photos, steps, first, batch_size=2).train_dataloader()
        next(iter(loader))
        again = module(photos, steps, second, batch_size=2)
        again.load_state_dict(loader.state_dict())
        wanted = finished(module(photos, steps, batch_size=2))[1:]
        assert_close(finished(again), wanted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", MODELS)
def test_lightning_finishes_batches_and_still_calls_the_models_hooks(photos, family, device):
    class Seeing(MODELS[family]):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return super().transfer_batch_to_device(batch, device, dataloader_idx) | {"own": 1}

        def training_step(self, batch, _):
            assert batch.pop("own") and batch["image"].device.type == device
            self.steps.append(batch | {"image": batch["image"].cpu()})
            return self.weight.sum()

        validation_step = training_step

    def seen(option):
        package = pl if family == "pytorch_lightning" else __import__("lightning").pytorch
        settings = QUIET | {"accelerator": device, "devices": 1, "enable_checkpointing": False}
        spec = {"image": {"dtype": "float32", "shape": [3, 3, 24, 24]}}
        made = module(photos, [prepare(size=24, crop="random")], option, train_spec=spec)
        package.Trainer(max_epochs=2, **settings).fit(model := Seeing(), datamodule=made)
        return model.steps

    got = seen(NORMALIZE)
    assert len(got) == 8
    assert_close(got, seen(None), 0 if device == "cpu" else 1e-5)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "has none"),
        ([prepare(), T.Map(dict, [], False)], r"step '1' \(Map\) may use \['image'\]"),
        ([prepare(), T.SampleSlices(1, ["image"])], r"SampleSlices\) .*\['image'\]"),
        ([prepare(), T.SimpleTransform({"image": abs}, True)], "device_transforms"),
    ],
)
def test_a_chain_that_uses_the_normalised_picture_is_refused(photos, steps, message):
    with pytest.raises(ConfigError, match=message):
        module(photos, steps, NORMALIZE).train_dataloader()


def test_a_mix_whose_parts_normalise_differently_is_refused(photos):
    parts = {str(std): {"shards": photos, "transforms": [prepare(std=std)]} for std in (0.5, 0.8)}
    with pytest.raises(ConfigError, match="same `mean` and `std`"):
        module(Mix(parts, 6), [], NORMALIZE).train_dataloader()


def test_a_loader_starts_no_cuda_and_pins_once_the_program_has(photos, monkeypatch):
    def start(*_):
        raise AssertionError("This would start CUDA, or keep forked processes from it.")

    for name in ("_lazy_init", "is_available", "current_device", "set_device"):
        monkeypatch.setattr(torch.cuda, name, start)
    monkeypatch.setattr(torch.Tensor, "pin_memory", start)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    made = module(photos, [prepare(size=[8, 8], flip=True)], NORMALIZE)
    assert made.element_spec()
    assert len(finished(made, loader := made.train_dataloader())) == 2
    pinned = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", pinned.append)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda one: pinned.append(one.shape) or one)
    assert len(finished(made, loader)) == 2
    assert pinned == [1, (3, 8, 8, 3), (3, 8, 8, 3)]


def test_jpegs_are_never_left_to_the_gpus_decoder(photos):
    """torchvision's writes into memory that queued kernels may still use."""
    with pytest.raises(TypeError, match="decode_on_device"):
        module(photos, [prepare()], "decode_on_device")


def test_a_users_collate_fn_is_refused(photos):
    made = module(photos, [prepare()], NORMALIZE)
    made.collate_fn = list
    with pytest.raises(ConfigError, match="collate_fn"):
        made.train_dataloader()


def every_kind():
    rng = np.random.default_rng(0)

    def ids(high, *shape):
        return rng.integers(0, high, shape, np.uint8)

    def planes(count, *shape):
        return (ids(count, *shape)[None] == np.arange(count).reshape(-1, *[1] * len(shape))) * 1

    for folder, sample in generated():
        if folder == "coco2017" and "instance_mask" in sample:
            count, *size = sample["instance_mask"].shape
            sample["panoptic_mask"] = planes(count, *size).astype(np.uint8)
            sample["panoptic_id"], sample["panoptic_isthing"] = np.arange(count), ids(2, count)
            sample["instance_iscrowd"] = sample["panoptic_iscrowd"] = ids(1, count)
        yield folder, sample
    for n in range(2):
        yield "ids", {"image.jpg": picture(240, 320, seed=n), "mask": ids(4, 240, 320, 1)}
        video, tracks = ids(256, 7 + n, 30, 40, 3), planes(2, 7 + n, 30, 40, 1).swapaxes(0, 1)
        clip = {"video": video, "segmentations": tracks.astype(np.uint8)}
        yield "tracks", clip | {"instance_iscrowd": ids(1, 2)}
        masks = ids(3, 7 + n, 30, 40, 1)
        yield "clips", {"video": video, "segmentations": masks, "proposal_ids": masks}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, samples = tmp_path_factory.mktemp("recipes"), list(every_kind())
    for folder in dict(samples):
        own = [sample for name, sample in samples if name == folder]
        frames = ["image", "mask"] if "cater" in folder else ["video", "segmentations"]
        frames = [name for name in (*frames, "backward_flow") if name in own[0]]
        write_shards(own, root / folder, frame_fields=frames)
    return root


class Echo(pl.LightningModule):
    def predict_step(self, batch, batch_idx):
        return batch


FOLDERS = {"coco": "coco2017", "voc": "voc2007", "clevrer": "clevrer", "movi": "movi_c"}
FOLDERS |= {"clevr": "clevr_with_masks", "cater": "cater_with_masks"}
OTHERS = {  # The first word that a recipe's name holds gives its dataset and its data.
    "coco": ("coco", "coco2017"),
    "voc": ("voc2007", "voc2007"),
    "ytvis": ("ytvis2021", "tracks"),
    "movi": ("movi_c", "movi_c"),
    "clevrer_masks": ("videos", "clips"),
    "clevrer": ("clevrer", "clevrer"),
    "davis": ("davis", "clips"),
    "episodes": ("videos", "clips"),
    "video_planes": ("movi_solid", "tracks"),
    "video": ("videos", "clips"),
    "clevrtex": ("clevrtex", "ids"),
    "ids": ("clevrtex", "ids"),
    "id_map": ("clevrtex", "ids"),
    "": ("shapes", "clevr_with_masks"),
}


@pytest.mark.parametrize(
    "recipe",
    [
        name
        if name in ("spot_coco", "basic_clevrer")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in shipped("recipe")
    ],
)
def test_every_recipe_gives_its_usual_batches(root, monkeypatch, recipe):
    monkeypatch.setenv("DATASET_PREFIX", str(root))
    dataset, folder = next(pair for word, pair in OTHERS.items() if word in recipe)
    if recipe in RECIPES:
        dataset = RECIPES[recipe][0]
        folder = next(folder for word, folder in FOLDERS.items() if word in dataset)
    shards = [f"dataset.{split}_shards={root / folder}" for split in ("train", "val")]
    small = ["dataset.batch_size=2", "dataset.eval_batch_size=2", "dataset.num_workers=0"]

    def batches(*more):
        made = from_config(f"dataset={dataset}", f"recipe={recipe}", *shards, *small, *more)
        found = []
        for training, loader in [(True, made.train_dataloader()), (False, made.val_dataloader())]:
            loader.check_device_transforms = False
            raw = list(itertools.islice(loader, 2))
            assert raw
            for batch in raw if more else ():
                assert {batch[name].dtype for name in batch["__unfinished__"]} == {torch.uint8}
            done = finished(made, raw, training=training)
            found += [batch | {"planned": loader.planned} for batch in done]
        if more:
            settings = {"limit_predict_batches": 1, "enable_checkpointing": False}
            made.test_shards = None  # So that it predicts on the validation split.
            assert_close(pl.Trainer(**QUIET | settings).predict(Echo(), made), done[:1], 0)
        return found

    wanted = batches()
    assert_close(batches(f"dataset.{NORMALIZE}=true"), wanted, 0)


def test_info_preview_and_profile_see_finished_batches(root, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(root))
    usual = ["dataset=coco", "recipe=slate_coco", f"dataset.val_shards={root / 'coco2017'}"]
    usual += ["dataset.num_workers=0"]
    ours = [*usual, f"dataset.{NORMALIZE}=true"]
    assert config_info(ours, "val") == config_info(usual, "val")
    assert pickle.dumps(config_cards(ours, "val", 1)) == pickle.dumps(config_cards(usual, "val", 1))
    assert "device steps" in str(config_profile(ours, "val", 1))
