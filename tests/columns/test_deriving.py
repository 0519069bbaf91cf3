import argparse
import functools
import shutil

import numpy as np
import pytest
import torch

from ocl_data import derive, open_shards, update, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.columns import refreshing
from ocl_data.errors import ConfigError, DataError
from tests.release.cases import total
from tests.support.data import ROOT, cli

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


class Lazy:
    """Loads its model at the first call, and counts its calls."""

    def __init__(self, k):
        self._k, self._model, self._calls = k, None, 0

    def __call__(self, sample):
        if self._model is None:
            self._model = torch.tensor(self._k)
        self._calls += 1
        return {"y": torch.tensor(sample["x"]) * self._model}


def column(split):
    return [float(sample["y"][0]) for sample in open_shards(split)]


def test_what_a_function_does_to_itself_is_no_other_setting(split):
    derive(split, "c", used := Lazy(2), fields=["x"])
    for value, function in enumerate((used, used, fresh := Lazy(2)), 3):
        update(split, [{"__key__": "2", "x": np.full(3, value)}], merge=True)
        derive(split, "c", function, refresh=True)
        assert column(split) == [2, 2, 2 * value, 2]
    assert (used._calls, fresh._calls) == (6, 1)
    change(split)
    used._model += 1
    for other in (used, Lazy(3)):
        with pytest.raises(ConfigError, match="derive it whole"):
            derive(split, "c", other, refresh=True)


def test_a_new_process_refreshes_what_a_used_function_derived(split, tmp_path):
    used, first = Lazy(2), shutil.copytree(split, tmp_path / "first")
    for url in (first, split):
        derive(url, "c", used, fields=["x"])
    for value in (3, 4):
        refreshing._EARLIER.clear()  # All that a process remembers.
        update(split, [{"__key__": "2", "x": np.full(3, value)}], merge=True)
        with pytest.raises(ConfigError, match="derive it whole"):
            derive(split, "c", Lazy(3), refresh=True)
        derive(split, "c", fresh := Lazy(2), refresh=True)
        assert column(split) == [2, 2, 2 * value, 2] and fresh._calls == 1


def test_flags_that_a_function_does_not_read_may_change(split, caplog):
    def function(sample):
        return scale(sample, args.k)

    args = argparse.Namespace(k=2, refresh=False)
    derive(split, "c", function, fields=["x"])
    change(split)
    args.refresh = True
    derive(split, "c", function, refresh=True)
    assert column(split) == [2, 2, 10, 2] and not caplog.messages


def with_generator(k):
    factors = (k for _ in range(99))
    return lambda sample: scale(sample, next(factors))


def with_cached_model(k):
    model = functools.cache(lambda: torch.nn.Linear(1, 1, bias=False))
    model().load_state_dict({"weight": torch.full((1, 1), k)})
    return lambda sample: scale(sample, model().weight.item())


def with_lookup(k):
    names = {"scale": scale, "K": k}
    return eval("lambda sample: scale(sample, globals()['K'])", names)


def with_numba(k):
    factor = pytest.importorskip("numba").njit(lambda: k)
    return lambda sample: scale(sample, factor())


@pytest.mark.parametrize(
    ("made", "reason"),
    [
        (with_generator, "holds a generator"),
        (with_cached_model, "has cached"),
        (with_lookup, "through `globals`"),
        (with_numba, "Numba"),
    ],
)
def test_a_function_without_an_identity_refreshes_all_rows(split, caplog, made, reason):
    before = derive(split, "c", made(1), fields=["x"])
    assert derive(split, "c", made(1), refresh=True) == before and not caplog.messages
    change(split)
    derive(split, "c", made(2), refresh=True)
    assert column(split) == [2, 2, 10, 2] and reason in caplog.text


def test_a_chains_interpolations_count_and_its_comments_do_not(split, tmp_path, monkeypatch):
    chain, text = (
        tmp_path / "chain.yaml",
        "a: {_target_: ocl_data.transforms.Map, fields: [x], batch_transform: false, transform: "
        f"{{_target_: {__name__}.Scale, k: '${{oc.decode:${{oc.env:K}}}}'}}}}",
    )
    chain.write_text(text)
    monkeypatch.setenv("K", "2")
    derive(split, "c", chain)
    change(split)
    monkeypatch.setenv("K", "3")
    with pytest.raises(ConfigError, match="derive it whole"):
        derive(split, "c", chain, refresh=True)
    monkeypatch.setenv("K", "2")
    chain.write_text(f"# Twice x.\n{text}")
    derive(split, "c", chain, refresh=True)
    assert column(split) == [2, 2, 10, 2]


def test_a_column_of_the_first_release_is_computed_whole_once(tmp_path, caplog):
    split = shutil.copytree(ROOT / "tests/fixtures/release-c4cb781/split", tmp_path / "split")
    for value, is_whole in ((7, True), (8, False)):
        caplog.clear()
        update(split, [{"__key__": "0", "x": np.float32([value])}], merge=True)
        with pytest.raises(ConfigError, match="derive it whole"):
            derive(split, "sums", by_constant, refresh=True)
        old = set(split.glob("columns/sums/*.tar"))
        derive(split, "sums", total, refresh=True)
        written = len(set(split.glob("columns/sums/*.tar")) - old)
        assert written == (4 if is_whole else 1) and ("all rows" in caplog.text) == is_whole
        assert [sample["total"] for sample in open_shards(split)[:2]] == [value, 2]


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
