import itertools

import pytest

import ocl_data
from tests.support.data import convert


@pytest.fixture
def run(tmp_path):
    """Converts into a new folder, and gives the samples of each split by key."""
    numbers = itertools.count()

    def run(command, raw, **options):
        run.out = tmp_path / f"out-{next(numbers)}"
        run.output = convert(command, raw=raw, out=run.out, **options)
        splits = {path.name: ocl_data.open_shards(path) for path in run.out.iterdir()}
        run.kinds = next(iter(splits.values())).kinds
        return {name: {s["__key__"]: s for s in split} for name, split in splits.items()}

    return run


@pytest.fixture
def refusal(tmp_path):
    """The message of a conversion that fails, and publishes nothing."""

    def refusal(command, raw, **options):
        output = convert(command, ok=False, raw=raw, out=tmp_path / "refused", **options)
        assert not list(tmp_path.glob("refused/*/ocl-manifest.json"))
        return " ".join(output.split())

    return refusal
