import numpy as np
import pytest
import torch

from ocl_data.datasets import collate_with_autopadding, collate_with_batch_size
from tests.support.data import assert_same


@pytest.mark.parametrize("collate", [collate_with_batch_size, collate_with_autopadding])
def test_every_kind_of_value(collate):
    def sample(n):
        plain = {"i": n, "f": n / 2, "b": bool(n), "s": str(n), "n": np.int16(n), "l": (n, 5)}
        mixed = np.ones(2, np.float32 if n else np.uint8)
        big = np.full((200, 200), n, np.uint16)
        return plain | {"texts": ["a"] * (n + 1), "d": {"t": torch.ones(2)}, "m": mixed, "big": big}

    nested = {"batch_size": 2} if collate is collate_with_autopadding else {}
    wanted = {
        "i": torch.tensor([0, 1]),
        "f": torch.tensor([0, 0.5], dtype=torch.float64),
        "b": torch.tensor([False, True]),
        "s": ["0", "1"],
        "n": torch.tensor([0, 1], dtype=torch.int16),
        "l": [torch.tensor([0, 1]), torch.tensor([5, 5])],
        "texts": [["a"], ["a", "a"]],
        "d": {"t": torch.ones(2, 2), **nested},
        "m": torch.ones(2, 2),
        "big": torch.arange(2).view(2, 1, 1).expand(2, 200, 200).to(torch.uint16),
        "batch_size": 2,
    }
    assert_same(collate([sample(0), sample(1)]), wanted)


@pytest.mark.parametrize("side", [2, 300])
def test_padding_fills_every_axis_and_absent_arrays(side):
    samples = [{"a": np.ones((side, side))}, {"a": np.ones((side, side))}, {"b": torch.ones(1)}]
    batch = collate_with_autopadding([*samples, {"a": np.full((1, side + 1), 2.0)}])
    assert batch["a"].shape == (4, side, side + 1)
    assert batch["a"].sum(dim=(1, 2)).tolist() == [side**2, side**2, 0, 2 * side + 2]
    assert batch["b"].tolist() == [[0], [0], [1], [0]]


@pytest.mark.parametrize(
    ("collate", "values", "error"),
    [
        (collate_with_batch_size, [np.ones(1), np.ones(2)], RuntimeError),
        (collate_with_autopadding, [np.ones(1), np.ones((1, 1))], ValueError),
        (collate_with_autopadding, [[1], [1, 2]], RuntimeError),
        (collate_with_batch_size, [{1}, {2}], TypeError),
        (collate_with_batch_size, [{"k": np.ones(1)}, {}], KeyError),
        (collate_with_batch_size, [{}, {"k": np.ones(1)}], KeyError),
    ],
)
def test_what_cannot_be_collated_names_its_field(collate, values, error):
    with pytest.raises(error, match="field_name"):
        collate([{"field_name": value} for value in values])


def test_none_beside_an_array_is_a_type_error():
    with pytest.raises(TypeError, match="NoneType in 'a'"):
        collate_with_batch_size([{"a": np.zeros(1)}, {"a": None}])


@pytest.mark.parametrize("collate", [collate_with_batch_size, collate_with_autopadding])
@pytest.mark.parametrize(
    "values",
    [
        [None, None],
        [None, 0.5],
        ["a", None],
        [{"k": 1}, None],
        [None, [1, 2]],
        [1, "1"],
        [["a"], "bc"],
        [["a", None], ["b", "c"]],
        [2**64, 1],
        [2**53 + 1, 0.5],
    ],
)
def test_json_that_cannot_be_stacked_stays_a_value_per_sample(collate, values):
    assert collate([{"json": {"v": value}} for value in values])["json"]["v"] == values


def test_an_absent_json_key_is_none_and_nan_is_a_number():
    got = collate_with_batch_size([{"j": {"a": float("nan")}}, {"j": {"a": 1, "b": 2}}])["j"]
    assert got["b"] == [None, 2]
    assert got["a"].isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("left", np.ones((4, 5, 3), np.uint8)),
        ("x", torch.full((2, 3, 8, 8), 0.5)),
        ("sandbox_mask", np.ones((4, 5, 1), np.uint8)),
    ],
)
def test_padding_makes_no_picture(name, value):
    with pytest.raises(KeyError, match=f"Sample 0 lacks the field '{name}'"):
        collate_with_autopadding([{}, {name: value}])


def test_three_masks_and_points_are_no_picture():
    full = {"objects": torch.ones(3, 8, 8), "points": np.ones((17, 3))}
    full["image"] = np.ones((3, 4, 5, 1), np.uint8)
    batch = collate_with_autopadding([{}, full])
    assert [batch[name].flatten(1).any(1).tolist() for name in full] == [[False, True]] * 3
