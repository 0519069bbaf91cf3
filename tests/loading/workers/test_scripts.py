"""Workers that import the user's script again, as `spawn` and `forkserver` have them do."""

import multiprocessing
import sys
import threading

import pytest

from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.loading.workers.pool import default_start_method
from tests.support.data import python

SCRIPT = """
import numpy as np
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule

RNG = np.random.default_rng()

def noisy(sample):
    return sample | {"noise": RNG.random()}

def batches(workers):
    steps = [T.Map(noisy, [], False), T.Map(lambda s: s | {"x": 2 * s["x"]}, [], False)]
    samples = [{"x": n} for n in range(4)]
    data = WebdatasetDataModule(
        samples, batch_size=2, train_transforms=steps, num_workers=workers,
        multiprocessing_context=%r,
    )
    return [(b["x"].tolist(), b["noise"].tolist()) for b in data.train_dataloader()]

if %s:
    assert batches(1) == batches(0)
"""


def run(folder, method, guard):
    (folder / "train.py").write_text(SCRIPT % (method, guard))
    return python(folder / "train.py", timeout=200)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_script_works_with_a_guard_and_is_told_of_it_without(tmp_path, method):
    guarded = run(tmp_path, method, '__name__ == "__main__"')
    assert guarded.returncode == 0, guarded.stderr
    bare = run(tmp_path, method, "True")
    assert bare.returncode == 1 and '__name__ == "__main__"' in bare.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("platform", "version", "chosen", "wanted"),
    [
        ("linux", (3, 14), None, "fork"),
        ("linux", (3, 14), "forkserver", "fork"),
        ("linux", (3, 14), "spawn", "spawn"),
        ("linux", (3, 13), "forkserver", "forkserver"),
        ("darwin", (3, 14), "spawn", "spawn"),
    ],
)
def test_linux_forks_unless_told_otherwise(monkeypatch, platform, version, chosen, wanted):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(sys, "version_info", version)
        patch.setattr(multiprocessing, "get_start_method", lambda allow_none: chosen)
        found = default_start_method()
    assert found == wanted


def test_a_step_that_cannot_be_pickled_is_refused_with_the_remedy():
    lock = threading.Lock()
    steps = [T.Map(lambda sample: lock and sample, [], False)]
    options = {"eval_transforms": steps, "multiprocessing_context": "forkserver"}
    with pytest.raises(ConfigError, match=r"`forkserver` need a pickled copy.*lock"):
        list(WebdatasetDataModule(val_shards=[{"x": 1}], **options).val_dataloader())
