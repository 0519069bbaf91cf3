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
        (collate_with_batch_size, [None, None], TypeError),
        (collate_with_batch_size, [{"k": 1}, {}], KeyError),
    ],
)
def test_what_cannot_be_collated_names_its_field(collate, values, error):
    with pytest.raises(error, match="field_name"):
        collate([{"field_name": value} for value in values])


def test_none_beside_an_array_is_a_type_error():
    with pytest.raises(TypeError, match="NoneType in 'a'"):
        collate_with_batch_size([{"a": np.zeros(1)}, {"a": None}])
