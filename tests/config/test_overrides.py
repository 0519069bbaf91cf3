"""A wrong override says what is wrong and how to write it."""

import pytest

from ocl_data import from_config
from ocl_data.errors import ConfigError

STEPS = "dataset.train_transforms"
MERGE = r".* write 'dataset.train_transforms=\{NAME"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{STEPS}=foo", f"must be a dict of steps, but it is 'foo'{MERGE}"),
        (f"{STEPS}=[a]", f"gives a list, but {STEPS} is a dict{MERGE}"),
        (STEPS + "={03_preprocessing:3}", f"03_preprocessing must be a step{MERGE}"),
        (STEPS + "={03_preprocessing:[a]}", "(?s)gives a list for a dict.*03_preprocessing:"),
        (STEPS + "={03_preprocessing:{transforms:x}}", f"must be a dict of functions{MERGE}"),
        (STEPS + "={03_preprocessing:{transforms:[x]}}", "gives a list for a dict"),
        (STEPS + "={03_preprocessing:{transforms:{image:8}}}", "image must be a function"),
        (STEPS + "={03_preprocesing:{a:1}}", "(?s)not there.*begin with `\\+`.*03_preprocessing:"),
        (f"+{STEPS}" + "={03_preprocesing:{a:1}}", "no `_target_`.*mean '03_preprocessing'"),
        ("dataset.batch_size=[1", r"`dataset.batch_size=\[1` is not a valid override.*bracket"),
        ("dataset.image_size=big", "dataset.image_size must be a number of pixels.*'big'"),
        ("dataset.mask_size=[a,b]", "dataset.mask_size must be a number of pixels"),
    ],
)
def test_a_wrong_override(monkeypatch, override, message):
    monkeypatch.setenv("DATASET_PREFIX", "unused")
    with pytest.raises(ConfigError, match=message):
        from_config("dataset=shapes", "recipe=basic", override)
