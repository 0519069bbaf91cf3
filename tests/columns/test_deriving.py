import logging
import shutil

import numpy as np
import pytest
import torch

from ocl_data import derive, open_shards, update, write_shards
from ocl_data.columns.chains import find_transform
from ocl_data.errors import ConfigError, DataError
from tests.release.cases import total
from tests.support.data import ROOT, cli


@pytest.fixture
def split(tmp_path):
    samples = ({"__key__": str(n), "x": np.ones(3), "box": [n, 1, 2, 3]} for n in range(4))
    write_shards(samples, tmp_path / "split", samples_per_shard=2)
    return tmp_path / "split"


def change(split):
    update(split, [{"__key__": "2", "x": np.full(7, 5.0)}], merge=True)


class Scale:
    def __init__(self, k):
        self.k, self.calls = k, 0

    def __call__(self, sample):
        self.calls += 1
        return sample | {"y": sample["x"] * self.k}


def column(split):
    return [float(sample["y"][0]) for sample in open_shards(split)]


def shards_written(split, *args, **options):
    old = set(split.glob("columns/*/*.tar"))
    derive(split, *args, **options)
    return len(set(split.glob("columns/*/*.tar")) - old)


@pytest.mark.parametrize(
    ("first", "then", "k", "calls"),
    [("a", "a", 2, 1), ("a", "b", 3, 4), ("a", None, 3, 4), (None, "a", 3, 4), (None, None, 3, 4)],
)
def test_a_refresh_keeps_rows_only_under_an_equal_version(split, caplog, first, then, k, calls):
    derive(split, "c", Scale(2), fields=["x"], version=first)
    change(split)
    derive(split, "c", function := Scale(k), refresh=True, version=then)
    assert column(split) == [k, k, 5 * k, k] and function.calls == calls
    assert ("all rows" in caplog.text) == (calls == 4)
    derive(split, "c", function, refresh=True, version=then)
    assert function.calls == (calls if then else 2 * calls)


def test_a_new_version_or_other_fields_renew_rows_that_are_not_stale(split):
    derive(split, "c", Scale(2), fields=["x"], version="a")
    derive(split, "c", Scale(3), refresh=True, version="b")
    assert column(split) == [3] * 4
    derive(split, "c", Scale(4), refresh=True, version="b", fields=["x", "box"])
    assert column(split) == [4] * 4


def test_the_log_says_how_to_make_a_run_resumable(split, caplog):
    caplog.set_level(logging.INFO, "ocl_data")
    derive(split, "c", Scale(2), version="a")
    assert "--version" not in caplog.text
    derive(split, "c", Scale(2))
    assert "--version" in caplog.text


def test_a_refresh_loses_no_field(split):
    before = derive(split, "c", Scale(2), fields=["x"])
    with pytest.raises(ConfigError, match=r"\['y'\], which this transform does not give"):
        derive(split, "c", lambda sample: {"z": 1}, refresh=True, version="a")
    assert open_shards(split).fingerprint == before


SHIPPED = "{_target_: ocl_data.preprocessing.AddFields, values: {y: [%s]}}"
OWN = f"{{_target_: {__name__}.Scale, k: %s}}"
LAMBDA = "\"${lambda_fn:'lambda s: dict(s, y=[%s])'}\""


def chain_file(folder, function):
    (path := folder / "chain.yaml").write_text(
        "a: {_target_: ocl_data.transforms.Map, fields: [x], batch_transform: false, "
        f"transform: {function}}}"
    )
    return path


@pytest.mark.parametrize(
    ("function", "version", "written"),
    [(SHIPPED, None, 1), (OWN, None, 2), (OWN, "a", 1), (LAMBDA, None, 2)],
)
def test_only_a_chain_of_shipped_steps_brings_its_version(split, function, version, written):
    derive(split, "c", chain := chain_file(split.parent, function % 2), version=version)
    change(split)
    chain.write_text(f"# A comment.\n{chain.read_text()}")
    assert shards_written(split, "c", chain, refresh=True, version=version) == written
    change_again = [{"__key__": "2", "x": np.ones(3)}]
    update(split, change_again, merge=True)
    derive(split, "c", chain_file(split.parent, function % 3), refresh=True, version=version)
    assert column(split) == [3] * 4


def test_a_file_that_a_step_loads_is_part_of_a_chains_version(tmp_path):
    from tokenizers import Tokenizer, models

    file, found = tmp_path / "tokenizer.json", []
    step = f"{{_target_: ocl_data.preprocessing.Tokenize, tokenizer: '{file}'}}"
    for word in "aab":
        Tokenizer(models.WordLevel({word: 0}, word)).save(str(file))
        found.append(find_transform(chain_file(tmp_path, step)))
    assert found[0].is_shipped and found[0].digest == found[1].digest != found[2].digest


@pytest.mark.parametrize("release", ["c4cb781", "cf97def"])
def test_a_released_column_is_computed_whole_once(tmp_path, release):
    split = shutil.copytree(ROOT / f"tests/fixtures/release-{release}/split", tmp_path / "split")
    for value, written in ((7, 4), (8, 1)):
        update(split, [{"__key__": "0", "x": np.float32([value])}], merge=True)
        with pytest.raises(ConfigError, match="derive it whole"):
            derive(split, "sums", column, refresh=True)
        assert shards_written(split, "sums", total, refresh=True, version="a") == written
        assert [sample["total"] for sample in open_shards(split)[:2]] == [value, 2]


def test_a_stale_row_has_no_shape(split):
    derive(split, "c", Scale(1), fields=["x"])
    change(split)
    assert open_shards(split)[:2].metadata("y.shape")[1]["y.shape"] == (3,)
    with pytest.raises(DataError, match="stale"):
        open_shards(split).metadata("y.shape")


def test_a_list_that_may_be_transposed_is_refused(split):
    write_shards(list(open_shards(split)), split := split.with_name("one shard"))
    with pytest.raises(ConfigError, match="Stack it"):
        derive(split, "c", lambda batch: {"y": [2 * v for v in batch["box"]]}, batch_size=4)
    derive(split, "c", lambda batch: {"y": 2 * torch.stack(batch["box"], 1)}, batch_size=4)
    assert open_shards(split)[3]["y"].tolist() == [6, 2, 4, 6]


def test_mistakes_on_the_command_line(split, tmp_path):
    (tmp_path / "bad.yaml").write_text("a: [")
    for words, message in (
        ([tmp_path / "bad.yaml"], "not valid YAML"),
        (["math:pi"], "Name a function"),
        (["reencoded_256", "--device", "cuda:99"], "Cannot use the device"),
    ):
        assert message in cli("derive", split, "c", *words, ok=False).output
