"""Overrides that try to replace a whole dict."""

import pytest

from ocl_data import from_config
from ocl_data.config.compose import compose
from ocl_data.errors import ConfigError


def test_an_empty_dict_is_refused_where_it_would_remove_nothing():
    chosen = "dataset=scannet", "recipe=basic_ids"
    assert compose(*chosen, "dataset.train_transforms=null").dataset.train_transforms is None
    compose("dataset=dummy_dataset", "dataset.data_shapes={}")
    with pytest.raises(ConfigError, match=r"03_preprocessing.*dataset.train_transforms=null"):
        compose(*chosen, "dataset.train_transforms={}")


@pytest.mark.parametrize("name", ["data_shapes", "data_types"])
def test_the_dummy_dataset_refuses_a_number_for_a_dict(name):
    with pytest.raises(ConfigError, match=f"`{name}` is 3, and must be a dict"):
        from_config("dataset=dummy_dataset", f"dataset.{name}=3")
