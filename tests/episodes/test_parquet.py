"""`convert parquet`."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import ocl_data
from tests.episodes.files import encoded, frames, mp4, numbers_of, parquet
from tests.support.data import assert_same, write

ROWS = parquet({"x": [1, 2]})
IDS = np.arange(12, dtype=np.uint8).reshape(3, 4)


def cells(*files):
    return [data and {"bytes": data, "path": None} for data in files]


def test_arrow_types_decide_where_no_description_does(tmp_path, run):
    webp = encoded(frames(1)[0], "WEBP")
    columns = {
        "photo": [webp, webp],
        "blob": [b"\0\1", None],
        "score": pa.array([0.5, 1.5], pa.float32()),
        "objects": [[{"box": [1.0, 2.0], "name": "a"}, {"box": [3.0, 4.0], "name": "b"}], []],
        "outline": [[[1, 2], [3]], None],
        "day": [datetime.date(2020, 1, 2)] * 2,
        "kind": pa.array(["u", "v"]).dictionary_encode(),
        "__index_level_0__": [7, 8],
        "label": ["x", "y"],
    }
    features = {"label": {"_type": "ClassLabel", "names": ["a"]}}  # It disagrees with the column.
    raw = write(tmp_path, {"t.parquet": parquet(columns, features, row_group_size=1)})
    first, second = run("parquet", raw / "t.parquet")["train"].values()
    assert (
        first.pop("photo").shape == (16, 16, 3)
        and webp in next(run.out.rglob("*.tar")).read_bytes()
    )
    wanted = {
        "__key__": "0",
        "blob.bin": b"\0\1",
        "score": np.array(0.5, np.float32),
        "objects_box": np.array([[1.0, 2.0], [3.0, 4.0]]),
        "objects_name": ["a", "b"],
        "outline": [[1, 2], [3]],
        "day": "2020-01-02",
        "kind": "u",
        "index_level_0": 7,
        "label": "x",
    }
    assert_same(first, wanted)
    assert second["objects_name"] == [] and not {"blob.bin", "outline"} & second.keys()
    assert (run.kinds["photo"], run.kinds["label"]) == ("image", "text")


def test_a_palette_decides_only_where_all_pictures_agree(tmp_path, run, refusal):
    mask, grey, photo = encoded(IDS, palette=True), encoded(IDS), encoded(frames(1)[0], "JPEG")
    columns = {"photo": cells(photo, photo, mask), "mask": cells(None, mask, mask)}
    found = run("parquet", write(tmp_path / "a", {"t.parquet": parquet(columns)}))["train"]
    assert_same(found["2"]["mask"], IDS[..., None])
    assert found["2"]["photo"].shape == (3, 4, 3) and "mask" not in found["0"]
    raw = write(tmp_path / "b", {"t.parquet": parquet({"mask": cells(grey, mask)})})
    assert "Sample '1'" in (message := refusal("parquet", raw)) and "--kind mask=ids" in message
    for sample in run("parquet", raw, kind="mask=ids")["train"].values():
        assert_same(sample["mask"], IDS[..., None])


def test_videos_and_pictures_by_path(tmp_path, run, refusal):
    columns = {"clip": cells(mp4(frames(4))), "image": [{"bytes": None, "path": "img/a.png"}]}
    features = {"clip": {"_type": "Video"}, "image": {"_type": "Image"}}
    files = {"t.parquet": parquet(columns, features), "img/a.png": encoded(frames(1, 3)[0])}
    sample = run("parquet", raw := write(tmp_path / "raw", files))["train"]["0"]
    assert numbers_of(sample["clip"]) == [0, 1, 2, 3] and numbers_of(sample["image"][None]) == [3]
    outside = {"image": [{"bytes": None, "path": "../a.png"}]}
    assert "points outside" in refusal("parquet", write(raw, {"t.parquet": parquet(outside)}))


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["data/train-00000-of-00001", "data/ood-00000-of-00001"], {"train": 2, "ood": 2}),
        (["train/test_a", "train/b", "dev/a"], {"train": 4, "validation": 2}),
        (["my_training1", "my-eval"], {"train": 2, "test": 2}),
        (["contest", "latest"], {"train": 4}),
    ],
)
def test_names_give_splits_as_on_the_hub(tmp_path, run, names, splits):
    found = run("parquet", write(tmp_path / "raw", {f"{name}.parquet": ROWS for name in names}))
    assert {split: len(rows) for split, rows in found.items()} == splits


CARD = """\ufeff---\r
configs:\r
- config_name: small\r
  data_files: [{split: holdout, path: [a/*, b/1.parquet]}]\r
- {config_name: large, data_dir: b}\r
dataset_info:\r
- config_name: small\r
  features: [{name: x, dtype: {class_label: {names: {'0': p, '2': r, '1': q}}}}]\r
---\r
"""


def test_the_card_gives_configurations_splits_and_class_names(tmp_path, run, refusal):
    files = {f"{name}.parquet": ROWS for name in ("a/0", "b/1", "b/2", "b/3")}
    raw = write(tmp_path / "raw", files | {"README.md": CARD.encode()})
    assert "one of small, large with --config" in refusal("parquet", raw)
    assert len(run("parquet", raw, config="large")["train"]) == 6
    assert len(run("parquet", raw, config="small")["holdout"]) == 4
    assert ocl_data.open_shards(run.out / "holdout").labels == {"x": ["p", "q", "r"]}


def test_ratios_divide_no_episode(tmp_path, run):
    raw = write(tmp_path / "raw", {"t.parquet": parquet({"episode_index": np.arange(40) // 10})})
    splits = run("parquet", raw, ratios="train=0.5,val=0.5")
    episodes = [{sample["episode_index"] for sample in own.values()} for own in splits.values()]
    assert sorted([*episodes[0], *episodes[1]]) == [0, 1, 2, 3]
    assert sorted(int(key) for own in splits.values() for key in own) == list(range(40))


@pytest.mark.parametrize(
    ("files", "options", "problem"),
    [
        ({"data/train-00000-of-00002.parquet": ROWS}, {}, "1 of the 2 files"),
        ({"a.parquet": ROWS[:-20]}, {}, "a.parquet: it is cut or damaged"),
        ({"a.parquet": ROWS, "b.parquet": parquet({"y": [1]})}, {}, "Only one of"),
        ({"a.parquet": parquet({"x": [0] * 9999})}, {"limit": "member_bytes=9999"}, "the limit"),
    ],
)
def test_damaged_tables_are_refused(tmp_path, refusal, files, options, problem):
    assert problem in refusal("parquet", write(tmp_path / "raw", files), **options)
