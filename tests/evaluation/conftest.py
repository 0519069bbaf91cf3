import pytest

from ocl_data import evaluate
from tests.evaluation.scenes import QUICK, by_colour, write_datasets


@pytest.fixture(scope="package")
def written(tmp_path_factory):
    write_datasets(folder := tmp_path_factory.mktemp("scenes"))
    return folder


@pytest.fixture
def scenes(written, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(written))
    return written


@pytest.fixture(scope="package")
def results(written):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATASET_PREFIX", str(written))
        return evaluate(by_colour, ["spot_coco", "videosaur_movi"], QUICK)
