"""Kinds along a chain: what steps are told, what they declare, and what is never padded."""

import inspect

import numpy as np
import pytest

from ocl_data import derive, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError, OclDataError

IDS = np.random.default_rng(0).integers(0, 4, (3, 4), np.uint8).repeat(8, 0).repeat(8, 1)
RGB = np.stack([IDS * 60] * 3, axis=-1)


def module(shards, *steps, **options):
    return WebdatasetDataModule(shards, shards, None, 2, None, steps, steps, 0, **options)


def first(shards, *steps, **options):
    return next(iter(module(shards, *steps, **options).val_dataloader()))


@pytest.fixture
def scenes(tmp_path):
    sample = {
        "rgb": RGB,
        "seg": IDS,
        "far": IDS.astype(np.float32),
        "box": np.float32([[0, 0, 8, 8]]),
    }
    kinds = {"rgb": "image", "seg": "ids:void=9", "far": "depth:of=rgb", "box": "boxes:of=rgb"}
    write_shards([sample] * 2, tmp_path / "scenes", kinds=kinds)
    return tmp_path / "scenes"


class Foreground(T.Transform):
    """A user's step that finds the mask by its kind."""

    one_to_one, void = True, None

    def for_fields(self, fields):
        step = Foreground()
        step.fields = tuple(name for name, info in fields.items() if info.holds("ids"))
        step.void = fields[step.fields[0]].kind.void
        return step

    def effect(self):
        return T.Effect(writes=("objects", "void"), kinds={"objects": "planes"})

    def __call__(self, samples):
        for sample in samples:
            yield sample | {"objects": sample[self.fields[0]][None] > 0, "void": self.void}


def test_kinds_follow_renames_copies_and_a_users_step(scenes):
    steps = (
        T.Map(P.RenameFields({"rgb": "left"}), ["rgb", "far"], False),
        Foreground(),
        T.DuplicateFields({"seg": "again"}, False),
        T.SimpleTransform({"seg": lambda ids: ids + 1}, True),
    )
    loader = module(scenes, *steps).val_dataloader()
    [batch] = loader
    assert batch["void"].tolist() == [9, 9] and "box" not in batch
    assert {
        name: (str(i.kind), i.assumed) for name, i in loader.batch_fields.items() if i.kind
    } == {
        "left": ("image", False),
        "far": ("depth:of=left", False),
        "seg": ("ids:void=9", True),
        "again": ("ids:void=9", False),
        "objects": ("planes", False),
    }


def test_parts_of_a_mix_must_agree_on_a_kind(scenes, tmp_path):
    write_shards([{"rgb": RGB, "seg": IDS}] * 2, tmp_path / "b", kinds={"seg": "ids"})
    mix = Mix({"a": {"shards": scenes}, "b": {"shards": tmp_path / "b"}}, 4)
    assert first(mix, fields=["rgb"])["rgb"].shape == (2, 24, 32, 3)
    with pytest.raises(ConfigError, match="ids:void=9 in one part"):
        first(mix, fields=["seg"])


def test_joint_augment_moves_what_the_kinds_say(scenes):
    copy = T.DuplicateFields({"rgb": "original"}, False)
    batch = first(scenes, copy, T.Map(P.JointAugment(64), ["seg", "far"], False))
    assert batch["seg"].shape == (2, 64, 64) and batch["far"].equal(batch["seg"].float())
    assert (batch["rgb"][..., 0] == batch["seg"] * 60).float().mean() > 0.7
    assert np.array_equal(batch["original"][0], RGB)
    with pytest.raises(ConfigError, match=r"\['box'\].*box_format"):
        first(scenes, T.Map(P.JointAugment(64), ["rgb", "box"], False))
    whole = P.JointAugment((48, 64), scale=(1, 1), flip=0, box_format="xywh")
    assert first(scenes, T.Map(whole, ["rgb", "box"], False))["box"][0].tolist() == [[0, 0, 16, 16]]


@pytest.mark.parametrize("kind", ["ids", "features:of=rgb"])
def test_a_column_moves_with_its_picture_or_is_refused(scenes, kind):
    aligned = {"aligned_with": "rgb"} if kind == "ids" else {}
    derive(
        scenes, "own", lambda s: {"own": s["seg"]}, fields=["seg"], kinds={"own": kind}, **aligned
    )
    flip = T.SimpleTransform({"rgb": P.PrepareImage(flip=True)}, False)
    with pytest.raises(ConfigError, match="computed for 'rgb'"):
        first(scenes, flip, fields=["own"])
    joint = T.Map(P.JointAugment(16), ["rgb", "seg", "own"], False)
    if kind != "ids":
        with pytest.raises(ConfigError, match=r"apart from \['own'\]"):
            first(scenes, joint)
        return
    batch = first(scenes, joint)
    assert batch["own"].equal(batch["seg"])
    each = T.SimpleTransform({"rgb": P.PrepareImage(12), "own": P.PrepareMask(12)}, False)
    assert first(scenes, each)["own"].shape == (2, 12, 16)


@pytest.mark.parametrize(
    ("name", "value", "kind", "padded"),
    [
        ("x", RGB, "image", False),
        ("x", IDS, "ids", False),
        ("x", np.ones((2, 8), np.float32), "features", False),
        ("x", np.full((2, 8, 8, 1), 7, np.uint8), "planes", True),
        ("x", np.ones((2, 17, 3)), "array", True),
        ("x.png", np.ones((8, 8), np.uint8), None, False),
        ("x", IDS, None, False),
        ("x", RGB[None, ..., :1], None, False),
        ("x", np.ones((2, 8, 8, 1), np.uint8), None, True),
        ("x", np.ones((2, 4), np.float32), None, True),
    ],
)
def test_only_lists_of_things_are_padded_when_absent(tmp_path, name, value, kind, padded):
    write_shards([{"n": 0, name: value}, {"n": 1}], tmp_path, kinds={"x": kind} if kind else {})
    if padded:
        assert not first(tmp_path, use_autopadding=True)["x"][1].any()
        return
    with pytest.raises(OclDataError, match="lacks the field 'x'"):
        first(tmp_path, use_autopadding=True)


def test_a_columns_absent_row_is_not_padded(tmp_path):
    write_shards([{"n": 0}, {"n": 1}], tmp_path)
    derive(tmp_path, "c", lambda s: {"m": 0} if s["n"] else {"m": 1, "x": np.ones(3)}, fields=["n"])
    with pytest.raises(OclDataError, match="lacks the field 'x'"):
        first(tmp_path, use_autopadding=True)


@pytest.mark.parametrize("streamed", [False, True])
def test_clips_cut_every_per_frame_field_that_is_read(tmp_path, streamed):
    steps = np.arange(9)
    episode = {"video": np.zeros((9, 4, 4, 3), np.uint8), "act": steps, "unread": steps}
    episode |= {"short": steps[:8], "box": np.zeros((9, 1, 4))}
    frames = ["video", "act", "unread", "short"]
    write_shards([episode] * 2, tmp_path, frame_fields=frames, kinds={"box": "boxes:of=video"})
    before = [T.Stream(iter)] if streamed else []
    rename = T.Map(P.RenameFields({"act": "action"}), ["act"], False)
    batch = first(
        tmp_path, *before, rename, T.SampleClips(3, ["video"], whole=["short"]), fields=["short"]
    )
    assert batch["action"].equal(batch["frame_index"])
    assert batch["short"].shape == (2, 8) and "unread" not in batch
    for field in ("short", "box"):
        with pytest.raises(OclDataError, match="`whole`"):
            first(tmp_path, *before, T.SplitClips(3, ["video"]), fields=[field])


def test_a_clip_of_a_padded_clip_keeps_its_padding(tmp_path):
    write_shards([{"video": np.zeros((3, 4, 4, 3), np.uint8)}], tmp_path, frame_fields=["video"])
    steps = (T.SplitClips(n, ["video"], remainder="pad") for n in (4, 2))
    assert first(tmp_path, *steps)["padding"].tolist() == [[False, False], [False, True]]


def test_shipped_classes_declare_their_effect_as_a_users_class_must():
    found = [getattr(package, name) for package in (T, P) for name in package.__all__]
    inheriting = [
        kind.__name__
        for kind in found
        if getattr(kind, "effect", T.Transform.effect) is not T.Transform.effect
        if "effect" not in vars(kind) and not inspect.isabstract(kind)
    ]
    assert not inheriting
