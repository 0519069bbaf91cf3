import functools

import numpy as np
import pytest
import torch

from ocl_data import derive, open_shards, update, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.errors import ConfigError, DataError
from tests.support.data import cli

FACTOR = 1


@pytest.fixture
def split(tmp_path):
    samples = ({"__key__": str(n), "x": np.ones(3), "box": [n, 1, 2, 3]} for n in range(4))
    write_shards(samples, tmp_path / "split")
    return tmp_path / "split"


def change(split):
    update(split, [{"__key__": "2", "x": np.full(7, 5.0)}], merge=True)


def scale(sample, k):
    return {"y": sample["x"] * k}


def by_constant(sample):
    return scale(sample, FACTOR)


class Scale:
    def __init__(self, k):
        self.k = k

    def __call__(self, sample):
        return scale(sample, self.k)


@pytest.mark.parametrize("kind", ["partial", "closure", "object", "chain", "constant"])
def test_a_refresh_with_other_settings_is_refused(split, monkeypatch, kind):
    def made(k):
        monkeypatch.setitem(globals(), "FACTOR", k)
        return {
            "partial": functools.partial(scale, k=k),
            "closure": lambda sample: scale(sample, k),
            "object": Scale(k),
            "chain": {"a": T.Map(P.AddFields({"y": [k]}), ["x"], False)},
            "constant": by_constant,
        }[kind]

    derive(split, "c", made(1), fields=["x"])
    change(split)
    with pytest.raises(ConfigError, match="derive it whole"):
        derive(split, "c", made(100), refresh=True)
    derive(split, "c", made(1), refresh=True)
    assert open_shards(split).by_key("2")["y"][0] == (1 if kind == "chain" else 5)


def test_a_stale_row_has_no_shape(split):
    derive(split, "c", by_constant, fields=["x"])
    change(split)
    assert open_shards(split)[:2].metadata("y.shape")[1]["y.shape"] == (3,)
    with pytest.raises(DataError, match="stale"):
        open_shards(split).metadata("y.shape")


def test_a_list_that_may_be_transposed_is_refused(split):
    with pytest.raises(ConfigError, match="Stack it"):
        derive(split, "c", lambda batch: {"y": [2 * v for v in batch["box"]]}, batch_size=4)
    derive(split, "c", lambda batch: {"y": 2 * torch.stack(batch["box"], 1)}, batch_size=4)
    assert open_shards(split)[3]["y"].tolist() == [6, 2, 4, 6]


def test_mistakes_on_the_command_line(split, tmp_path):
    (tmp_path / "bad.yaml").write_text("a: [")
    for words, message in (
        ([tmp_path / "bad.yaml"], "not valid YAML"),
        (["math:pi"], "Name a function"),
        (["resized_224", "--device", "cuda:99"], "Cannot use the device"),
    ):
        assert message in cli("derive", split, "c", *words, ok=False).output
