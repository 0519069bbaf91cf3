"""`encoder=`: batches gain the features of their very pictures, and nothing else changes."""

import json
import pickle
import re
import shlex

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torchvision import transforms as tv

from ocl_data import from_config, open_shards, precompute, update, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.config.compose import shipped
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.metrics import ObjectDiscovery
from tests.support.data import ROOT, absent, assert_same, cli, picture, snapshot
from tests.support.encoders import OWN, Rows, rows_of
from tests.support.recipes import reopened, write_dataset
from tests.support.videos import encode, moving

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SMALL = "dataset.num_workers=0", "dataset.batch_size=2", "dataset.image_size=16"
CENTRED = "dataset.train_transforms={03c_preprocessing:{transforms:{video:{crop:center}}}}"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def batches(data, split="train"):
    return list(getattr(data, f"{split}_dataloader")())


def run_advice(error):
    cli(*shlex.split(re.search("`ocl-data (.*?)`", str(error))[1]), "--workers", 0)


def without(found, *names):
    return [{name: v for name, v in batch.items() if name not in names} for batch in found]


@pytest.mark.parametrize(
    ("dataset", "field", "overrides"),
    [
        ("coco", "image", ["recipe=spot_coco"]),
        slow("coco", "image", ["recipe=dinosaur_coco", "dataset.num_workers=2"]),
        slow("movi_c_image", "image", ["recipe=dinosaur_movi"]),
        ("movi_c", "video", ["recipe=videosaur_movi", "dataset.image_size=20"]),
        slow("ytvis2021", "video", ["recipe=videosaur_ytvis", "clips.short_side=22", CENTRED]),
        ("videos", "video", ["recipe=basic_video"]),
    ],
)
def test_a_recipe_gains_the_features_of_its_pictures(tmp_path, dataset, field, overrides):
    data = from_config(*write_dataset(dataset, tmp_path, 6), *SMALL, *overrides, *OWN)
    plain, lean = reopened(data), reopened(data)
    plain.encoder, lean.encoder.keep_image = None, False
    wanted = {split: batches(plain, split) for split in ("train", "val")}
    precompute(data)
    for split in wanted:
        found = batches(data, split)
        assert_same(without(found, "features"), wanted[split])
        assert str(data.batch_fields(split)["features"].kind) == f"features:of={field}"
        for batch in found:
            real = batch["labelled"] if dataset == "ytvis2021" and split == "val" else ...
            assert_same(batch["features"][real], rows_of(batch[field], *IMAGENET)[real])
        assert_same(batches(lean, split), without(found, field) if split == "train" else found)
    assert field not in lean.batch_fields()


@pytest.fixture
def pictures(tmp_path):
    samples = ({"image.jpg": picture(12, 17 + n, seed=n), "text": "a"} for n in range(12))
    write_shards(samples, tmp_path / "train", samples_per_shard=5)
    return tmp_path / "train"


def prepare(field="image", **options):
    options = {"size": 8, "crop": "center", "flip": True} | options
    return T.SimpleTransform({field: P.PrepareImage(**options)}, False)


def module(shards, *steps, model=None, size=12, **options):
    encoder = P.Encoder(model or Rows(), **{"version": "v1"} | options)
    steps = steps or [prepare()]
    return WebdatasetDataModule(
        shards, batch_size=size, train_transforms=steps, num_workers=0, encoder=encoder
    )


class Noise:
    def effect(self):
        return T.Effect(writes=("noise",))

    def __call__(self, sample):
        return sample | {"noise": torch.rand(1)}


@pytest.mark.parametrize("flip_first", [False, True])
def test_each_camera_flips_with_its_own_features_and_later_draws_stay(tmp_path, flip_first):
    write_shards(({f"{n}.jpg": picture(12, 17, seed=s) for n in "ab"} for s in range(12)), tmp_path)
    both = {
        name: P.PrepareImage(8, crop="center", flip=True, flip_first=flip_first) for name in "ab"
    }
    noise = T.Map(Noise(), [], False)
    steps = noise, T.SimpleTransform(both, False), noise
    precompute(data := module(tmp_path, *steps))
    [batch] = batches(data)
    assert not torch.equal(batch["a"], batch["b"])
    assert_same([batch["a_features"], batch["b_features"]], [rows_of(batch[n]) for n in "ab"])
    data.encoder = None
    data.load_state_dict(module(tmp_path, *steps).state_dict())
    assert_same(batches(data), without([batch], "a_features", "b_features"))
    [lean] = batches(module(tmp_path, *steps, keep_image=False, pictures=["a"]))
    assert_same(
        [lean.pop("features"), lean],
        [batch["a_features"], *without([batch], "a", "a_features", "b_features")],
    )


def test_training_reads_neither_pixels_nor_the_model(tmp_path):
    overrides = [*write_dataset("coco", tmp_path), *SMALL, "recipe=spot_coco", *OWN]
    overrides += ["encoder.keep_image=false", "dataset.val_shards=null"]
    [[column]] = precompute(data := from_config(*overrides)).values()
    wanted = batches(data)
    for tar in tmp_path.glob("*.tar"):
        tar.write_bytes(bytes(tar.stat().st_size))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("tests.support.encoders.Rows")
        assert_same(batches(pickle.loads(pickle.dumps(from_config(*overrides)))), wanted)
    assert [path.name for path in (tmp_path / "columns").iterdir()] == [column]


def test_a_validation_batch_is_scored_under_its_protocol(tmp_path):
    overrides = [*write_dataset("coco", tmp_path), *SMALL, "recipe=spot_coco", *OWN]
    precompute(data := from_config(*overrides, "dataset.train_shards=null"))
    metric = ObjectDiscovery("spot_coco")
    for batch in batches(data, "val"):
        metric.update(batch["features"].float().mT.unflatten(-1, (4, 4)).softmax(1), batch)
    assert 0 < metric.compute()["mbo"] < 1


def test_missing_or_stale_features_stop_with_the_command_that_stores_them(tmp_path):
    overrides = [*write_dataset("coco", tmp_path), *SMALL, "recipe=dinosaur_coco", *OWN]
    data = from_config(*overrides, "dataset.val_shards=null")
    for _ in "missing", "stale":
        with pytest.raises(NotFoundError, match="missing or stale") as caught:
            reopened(data).train_dataloader()
        run_advice(caught.value)
        for batch in batches(reopened(data)):
            assert_same(batch["features"], rows_of(batch["image"], *IMAGENET))
        update(tmp_path, [{"__key__": "1", "image.jpg": picture(43, 64, seed=99)}], merge=True)


def test_another_version_or_setting_never_reuses_rows(pictures):
    config = {"_target_": "tests.support.encoders.Rows", "scale": 255}
    precompute(module(pictures, model=config))
    assert batches(module(pictures, model=dict(reversed(config.items())), batch_size=3))
    for changed in {"version": "v2"}, {"mean": 0.5}, {"model": config | {"scale": 1}}:
        with pytest.raises(NotFoundError, match=r"ocl_data\.precompute\(data\)"):
            module(pictures, **{"model": config} | changed).train_dataloader()
    with pytest.raises(NotFoundError):
        module(pictures, prepare(interpolation="bicubic"), model=config).train_dataloader()


def test_the_model_gets_batches_and_only_the_rows_that_changed(pictures):
    sizes = []

    def counting(batch):
        sizes.append(len(batch))
        return batch.flatten(2)

    precompute(module(pictures, model=counting, batch_size=6))
    assert sizes == [4, 4, 6, 4, 6, 4, 4]  # Two pairs try the model. Each is also mirrored.
    update(
        pictures,
        [{"__key__": open_shards(pictures)[3]["__key__"], "image.jpg": picture()}],
        merge=True,
    )
    for wanted in [2, 2], [2]:  # One stored picture is checked.
        sizes.clear()
        precompute(module(pictures, model=counting))
        assert sizes == wanted


def test_a_long_video_file_is_encoded_in_groups_and_a_clip_reads_only_its_frames(tmp_path):
    write_shards([{"video.mp4": encode(moving(70, 16, 32))}], tmp_path, frame_fields=["video"])
    sizes = []
    steps = T.SampleClips(3, ["video"]), prepare("video", flip=False, size=16)
    data = module(
        tmp_path,
        *steps,
        model=lambda x: sizes.append(len(x)) or Rows().eval()(x),
        batch_size=99,
        size=1,
    )
    [columns] = precompute(data).values()
    assert sizes == [2, 2, 32, 32, 6]
    [batch] = batches(data)
    assert_same(batch["features"], rows_of(batch["video"]))
    [tar] = (tmp_path / "columns" / columns[0]).glob("*.tar")
    stored, clip = tar.read_bytes(), batch["features"].numpy().tobytes()
    start = stored.index(clip)
    tar.write_bytes(bytes(start) + clip + bytes(len(stored) - start - len(clip)))
    assert_same(batches(module(tmp_path, *steps, model=data.encoder.model, size=1)), [batch])


def test_the_parts_of_a_mix_each_have_features(pictures, tmp_path):
    write_shards(({"image.png": picture(9, 9, "PNG", seed=n)} for n in range(3)), tmp_path / "b")
    precompute(
        data := module(Mix({"a": {"shards": pictures}, "b": {"shards": tmp_path / "b"}}, 12))
    )
    [batch] = batches(data)
    assert_same(batch["features"], rows_of(batch["image"]))


def test_a_grey_picture_serves_for_all_three_colours(tmp_path):
    write_shards(({"image": np.eye(9, 12, n, np.uint8) * 200} for n in range(12)), tmp_path)
    precompute(data := module(tmp_path))
    [batch] = batches(data)
    assert_same(batch["features"], rows_of(batch["image"].expand(-1, 3, -1, -1)))


def test_remote_features_are_read_though_larger_than_their_pictures(pictures, serve):
    precompute(data := module(pictures, prepare(size=24)))
    remote = module(f"{serve(pictures.parent).url}/train", prepare(size=24))
    assert_same(batches(remote), batches(data))


def test_a_state_resumes_with_the_same_features(pictures):
    precompute(data := module(pictures, size=3))
    running = iter(data.train_dataloader())
    next(running)
    (resumed := module(pictures, size=3)).load_state_dict(data.state_dict())
    assert_same(batches(resumed), list(running))


def on_image(function, batch=False):
    return T.SimpleTransform({"image": function}, batch)


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([prepare(crop="random")], {}, "crops 'image' at random"),
        ([prepare(crop="random_resized")], {}, "crops 'image' at random"),
        ([prepare(), on_image(tv.ColorJitter(0.4))], {}, "after its features"),
        ([prepare(), on_image(tv.RandomHorizontalFlip(), True)], {}, "after its features"),
        ([prepare(), on_image(P.OrigCenterCrop())], {}, "after its features"),
        ([prepare(), T.Map(dict, [], False)], {}, "after its features"),
        ([on_image(np.fliplr), prepare()], {}, r"before it are: step '0' \(SimpleTransform\)"),
        ([T.Stream(iter), prepare()], {}, "It is streamed"),
        ([prepare(normalize=False), prepare()], {}, "would replace the field 'features'"),
        ([prepare(max_value=200)], {}, "as uint8"),
        ([on_image(tv.ToTensor())], {}, "has no such step"),
        ([prepare()], {"pictures": ["imgae"]}, "Did you mean 'image'"),
        ([prepare()], {"name": "text"}, "would replace the field 'text'"),
        ([prepare(), on_image(P.Denormalize([0], [1]))], {"keep_image": False}, "leaves out"),
        ([prepare(crop=None)], {}, "would not form a batch"),
        ([prepare()], {"model": lambda x: x}, r"a tensor B,N,D .*\[4, 3, 8, 8\]"),
        ([prepare()], {"model": Rows(1e6)}, "float16 holds only"),
        ([prepare()], {"model": lambda x: 1 / 0}, "The encoder failed: ZeroDivisionError"),
    ],
)
def test_what_features_cannot_follow_is_refused_before_anything_is_written(
    pictures, steps, options, message
):
    before = snapshot(pictures)
    with pytest.raises(ConfigError, match=message):
        precompute(module(pictures, *steps, **options))
    assert snapshot(pictures) == before


@pytest.mark.slow
def test_the_advice_for_a_random_crop_works(tmp_path):
    overrides = [*write_dataset("voc2012_trainaug", tmp_path), *SMALL, "recipe=spot_voc", *OWN]
    with pytest.raises(ConfigError) as caught:
        from_config(*overrides).train_dataloader()
    assert precompute(*overrides, re.search("'(dataset.*?)'", str(caught.value))[1])


@pytest.mark.parametrize("as_set", [False, True])
def test_a_recipe_that_crops_at_random_can_still_be_evaluated(tmp_path, as_set):
    overrides = [*write_dataset("voc2012_trainaug", tmp_path), *SMALL, "recipe=spot_voc", *OWN]
    sets = {"val_shards": {"voc": {"overrides": overrides}}, "num_workers": 0}
    data = WebdatasetDataModule(**sets) if as_set else from_config(*overrides)
    with pytest.raises(NotFoundError) as caught:
        data.val_dataloader()
    run_advice(caught.value)
    batch = next(iter(data.val_dataloader()["voc"] if as_set else data.val_dataloader()))
    assert_same(batch["features"], rows_of(batch["image"], *IMAGENET))


@pytest.mark.parametrize("keep_image", [True, False])
def test_normalising_on_the_device_changes_nothing(pictures, keep_image):
    precompute(data := module(pictures, keep_image=keep_image))
    late = WebdatasetDataModule(
        pictures,
        None,
        None,
        12,
        train_transforms=[prepare()],
        num_workers=0,
        encoder=data.encoder,
        normalize_on_device=True,
    )
    assert_same(list(map(late.apply_device_transforms, late.train_dataloader())), batches(data))


def test_a_model_that_fails_later_stops_the_run_and_a_damaged_picture_does_not(pictures):
    calls = []

    def model(batch):
        if len(calls) == 3:
            raise RuntimeError("CUDA out of memory.")
        calls.append(len(batch))
        return batch.flatten(2)

    key = open_shards(pictures)[11]["__key__"]
    with pytest.raises(ConfigError, match=r"Lower encoder\.batch_size"):
        precompute(module(pictures, model=model))
    with pytest.raises(NotFoundError):
        module(pictures, model=model).train_dataloader()
    calls += [0]
    tar = sorted(pictures.glob("*.tar"))[-1]
    stored = tar.read_bytes()
    at = stored.rindex(b"JFIF")
    tar.write_bytes(stored[:at] + b"JFIX" + stored[at + 4 :])
    precompute(data := module(pictures, model=model))
    assert calls[4:] == [4, 4, 10, 2]  # The first shard was kept.
    with pytest.raises(DataError, match=key):
        batches(data)
    tar.write_bytes(stored)
    precompute(data := module(pictures, model=model))
    assert calls[8:] == [2, 2] and batches(data)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["encoder=dino_vitb61"], "Did you mean 'dino_vitb16'"),
        (["encoder.keep_image=false"], "needs an encoder"),
        (["encoder=dino_vitb16", "encoder.keep_imgae=false"], "Did you mean 'keep_image'"),
        (["encoder=dino_vitb16", "encoder.keep_image='no'"], "true or false"),
        (["encoder=dino_vitb16", "encoder.block=0"], "above zero"),
        (["encoder=dino_vitb16", "encoder.checkpoint=vit_base_patch16_224"], "has no tag"),
        (["encoder=dino_vitb16", "encoder.checkpoint='local-dir:x'"], "give it a version"),
        (["encoder=dino_vitb16", "dataset.use_precomputed=false"], "are precomputed"),
        (["encoder=own"], "needs a `model`"),
        (OWN[:2], "give it a version"),
        ([*OWN, "encoder.version=1.10"], "is a text"),
    ],
)
def test_mistakes_in_a_config(overrides, message):
    with pytest.raises(ConfigError, match=message):
        from_config("dataset=base", "dataset.train_shards=x", *overrides)


def by_hand(model, pictures, block):
    """A block's output and keys, by running the layers of timm's model one after another."""
    tokens = model._pos_embed(model.patch_embed(pictures))
    for layer in model.blocks[:block]:
        weight, bias = (one.chunk(3)[1] for one in layer.attn.qkv.parameters())
        keys, tokens = layer.norm1(tokens) @ weight.T + bias, layer(tokens)
    return tokens[:, model.num_prefix_tokens :], keys[:, model.num_prefix_tokens :]


def assert_rounded(stored, exact):
    """Half a step of float16, and float32's own error in the sums."""
    assert stored.dtype == torch.float16
    torch.testing.assert_close(stored.float(), exact, rtol=2**-11, atol=2e-4)


def test_timm_gives_a_blocks_output_before_the_norm_and_its_keys(tmp_path):
    import timm
    from safetensors.torch import save_file

    for name in shipped("encoder").keys() - {"own"}:
        checkpoint = OmegaConf.load(ROOT / f"configs/encoder/{name}.yaml").encoder.checkpoint
        assert timm.get_pretrained_cfg(checkpoint).hf_hub_id == f"timm/{checkpoint}"
    small = {"embed_dim": 12, "depth": 3, "num_heads": 2, "img_size": 40, "reg_tokens": 2}
    model = timm.create_model("vit_small_patch8_224", num_classes=0, dynamic_img_size=True, **small)
    (folder := tmp_path / "model").mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    statistics = {"mean": IMAGENET[0], "std": IMAGENET[1], "num_classes": 0}
    config = {
        "architecture": "vit_small_patch8_224",
        "model_args": small,
        "pretrained_cfg": statistics,
    }
    (folder / "config.json").write_text(json.dumps(config))
    overrides = [*write_dataset("coco", tmp_path / "data"), *SMALL, "recipe=dinosaur_coco"]
    overrides += ["encoder=dino_vits8", f"encoder.checkpoint='local-dir:{folder}'"]
    overrides += ["encoder.version=1", "encoder.attention_keys=true", "dataset.val_shards=null"]
    data = from_config(*overrides)

    def changed(**settings):
        vars((other := reopened(data)).encoder).update(settings)
        return other

    for block in None, 2:
        precompute(changed(block=block), device="cpu")
        for batch in (found := batches(changed(block=block))):
            output, keys = by_hand(model.eval().requires_grad_(False), batch["image"], block)
            assert_rounded(batch["features"], output)
            assert_rounded(batch["attention_keys"], keys)
    assert_same(batches(changed(block=2, keep_image=False)), without(found, "image"))
    with pytest.raises(ConfigError, match="has 3 blocks"):
        precompute(changed(block=4))
    with pytest.raises(ConfigError, match="device 'gpu' cannot be used"):
        precompute(changed(block=1), device="gpu")
    with pytest.raises(ConfigError, match="image_size=16"):
        data.encoder.load("output", None)(np.zeros((1, 20, 20, 3), np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("size", [224, 336])
def test_real_dinov2_features_are_those_of_transformers_with_antialiased_positions(
    coco, tmp_path, size
):
    from transformers import AutoModel

    try:
        model = AutoModel.from_pretrained("facebook/dinov2-small").eval().requires_grad_(False)
    except OSError as error:
        absent(f"the model cannot be loaded: {error}")
    first, grid = model.embeddings.position_embeddings.split([1, 37 * 37], dim=1)
    grid = grid.mT.unflatten(-1, (37, 37))
    grid = torch.nn.functional.interpolate(grid, size // 14, mode="bicubic", antialias=True)
    positions, keys = torch.cat([first, grid.flatten(2).mT], dim=1), []
    model.embeddings.interpolate_pos_encoding = lambda *_: positions
    last = dict(model.encoder.layer[11].named_modules())
    projection = last.get("attention.k_proj") or last["attention.attention.key"]
    projection.register_forward_hook(lambda _, __, made: keys.append(made[:, 1:]))
    source = open_shards(coco / "val", fields=["image"])[0]
    write_shards([{"image": source["image"]}], tmp_path / "one")
    overrides = ["dataset=base", f"dataset.train_shards={tmp_path / 'one'}", "recipe=spot_coco"]
    overrides += [*SMALL, f"dataset.image_size={size}", "dataset.batch_size=1"]
    data = from_config(*overrides, "encoder=dinov2_vits14", "encoder.attention_keys=true")
    precompute(data)
    loader = data.train_dataloader()
    sides = {batch["image"].numpy().tobytes(): batch for _ in range(8) for batch in loader}
    one, mirrored = sides.values()
    assert torch.equal(one["image"].flip(-1), mirrored["image"])
    for batch in one, mirrored:
        states = model(batch["image"], output_hidden_states=True).hidden_states
        assert_rounded(batch["features"], states[12][:, 1:])
        assert_rounded(batch["attention_keys"], keys.pop())
