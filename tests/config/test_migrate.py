import pytest
import yaml

from tests.support.data import cli

BEFORE = """\
# Keeps ocl.datasets in a comment.
defaults:
  - /experiment/slot_attention/clevr6
  - /dataset: clevr6  # the subset
  - _self_
model: {_target_: ocl.perceptual_grouping.SlotAttention, name: clevr6}
dataset:
  _target_: "ocl.datasets.WebdatasetDataModule"
  steps:
    - _target_: torchvision.transforms.Resize  # short side
      size: 224
    - {_target_: torchvision.transforms.RandomResizedCrop, size: 3}
    - {_target_: torchvision.transforms.Resize, antialias: true}
    - _target_: torchvision.transforms.Resize
      interpolation: ${torchvision_interpolation_mode:NEAREST}
    - _target_: torchvision.transforms.ToPILImage
    - _target_: torchvision.transforms.Resize
  video:
    _target_: ocl.transforms.VideoDecoder
    video_reader_kwargs:
      ctx: &cpu
        _target_: decord.cpu  # no GPU
        dev_id: 0

      # scaled
      height: 64
  only:
    ctx: *cpu
  listed:
    - ctx: *cpu
      height: 3
    - ctx: *cpu
  flow: {ctx: {_target_: decord.cpu}, width: 3}
"""
AFTER = """\
# Keeps ocl.datasets in a comment.
defaults:
  - /experiment/slot_attention/clevr6
  - /dataset: clevr5  # the subset
  - _self_
model: {_target_: ocl.perceptual_grouping.SlotAttention, name: clevr6}
dataset:
  _target_: "ocl_data.datasets.WebdatasetDataModule"
  steps:
    - _target_: torchvision.transforms.Resize  # short side
      antialias: false
      size: 224
    - {_target_: torchvision.transforms.RandomResizedCrop, antialias: false, size: 3}
    - {_target_: torchvision.transforms.Resize, antialias: true}
    - _target_: torchvision.transforms.Resize
      interpolation: ${torchvision_interpolation_mode:NEAREST}
    - _target_: torchvision.transforms.ToPILImage
    - _target_: torchvision.transforms.Resize
  video:
    _target_: ocl_data.transforms.VideoDecoder
    video_reader_kwargs:
      # no GPU

      # scaled
      height: 64
  only:
    {}
  listed:
    -
      height: 3
    -
      {}
  flow: {width: 3}
"""


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\n", "utf-16")]
)
def test_a_diff_then_a_write_then_nothing(tmp_path, newline, encoding):
    path, before = tmp_path / "a.yaml", BEFORE.replace("\n", newline).encode(encoding)
    path.write_bytes(before)
    shown = cli("migrate", tmp_path)
    assert "+  - /dataset: clevr5" in shown.stdout and "five objects" in shown.stderr
    assert path.read_bytes() == before
    cli("migrate", path, "--write")
    assert path.read_bytes() == AFTER.replace("\n", newline).encode(encoding)
    assert yaml.safe_load(AFTER)["dataset"]["only"] == {}
    assert cli("migrate", tmp_path, "--write").output == "Nothing to change.\n"


def test_references_to_clevr6_in_every_form(tmp_path):
    (tmp_path / "dataset").mkdir()
    text = "defaults: [X, /dataset/X@other, {override /dataset@a: 'X'}, X_image]\n"
    path = tmp_path / "dataset/mine.yaml"
    path.write_text(text.replace("X", "clevr6"))
    cli("migrate", tmp_path, "--write")
    assert path.read_text() == text.replace("X_", "clevr6_").replace("X", "clevr5")


def test_a_users_own_clevr6_keeps_its_references(tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/clevr6.yaml").write_text("train_size: 26240\n")
    (tmp_path / "run.yaml").write_text("defaults: [{dataset: clevr6}]\n")
    assert cli("migrate", tmp_path).output == "Nothing to change.\n"


def test_one_broken_file_stops_all_writing(tmp_path):
    (tmp_path / "a.yaml").write_text(BEFORE)
    (tmp_path / "b.yaml").write_text("a: [")
    assert "b.yaml is not valid YAML" in cli("migrate", tmp_path, "--write", ok=False).output
    assert (tmp_path / "a.yaml").read_text() == BEFORE


RANGES = """\
train_shards: ${oc.env:DATASET_PREFIX}/movi_c/train/shard-{000000..000298}.tar  # all
train_size: 9737
val_shards: &both
  - "/data/voc2012_detection/train/shard-{000000..000021}.tar"
  - "/data/voc2012_detection/val/shard-{000000..000022}.tar"
val_size: 11540
test_shards: *both
test_size: 100
"""


def test_whole_ranges_and_their_sizes_become_folders_on_request(tmp_path):
    (path := tmp_path / "a.yaml").write_text(RANGES)
    assert "Nothing to change" in cli("migrate", path, "--write").output
    assert "line 8: test_size" in cli("migrate", path, "--write", "--folders").output
    both = ["/data/voc2012_detection/train", "/data/voc2012_detection/val"]
    assert yaml.safe_load(path.read_text()) == {
        "train_shards": "${oc.env:DATASET_PREFIX}/movi_c/train",
        "train_size": None,
        "val_shards": both,
        "val_size": None,
        "test_shards": both,
        "test_size": 100,
    }
    assert "# all" in path.read_text()
    assert "Nothing to change" in cli("migrate", path, "--folders").output


@pytest.mark.parametrize(
    "shards",
    [
        "/d/movi_c/train/shard-{000000..000297}.tar",
        "/d/movi_c/train/shard-{000001..000298}.tar",
        "/d/movi_c/train/shard-000000.tar",
        "/d/clevrer/validation/shard-{000000..000050}.tar",
        "/d/my-movi_c/train/shard-{000000..000298}.tar",
        "['/d/movi_c/train/shard-{000000..000298}.tar', '/d/movi_c/val/shard-000001.tar']",
    ],
)
def test_a_part_of_a_split_never_becomes_all_of_it(tmp_path, shards):
    text = f"train_shards: {shards}\ntrain_size: 9737\n"
    (path := tmp_path / "a.yaml").write_text(text)
    assert f"Left as it is: {path}, line 1" in cli("migrate", path, "--write", "--folders").output
    assert path.read_text() == text
