"""Real Lightning runs over gloo."""

import pytest

from tests.support.data import write_numbered
from tests.support.ranks import launch, noted

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return {count: write_numbered(root / str(count), count, 37) for count in (3, 7, 60, 101)}


def seen(folder, steps=slice(None)):
    return [key for rank in noted(folder, "step") for keys, _ in rank[steps] for key in keys]


@pytest.mark.parametrize(("world", "family"), [(2, "pytorch_lightning"), (3, "lightning.pytorch")])
def test_equal_steps_exact_validation_and_a_resume_after_a_kill(data, tmp_path, world, family):
    def run(name, val=101, **options):
        shards = {"train_shards": data[101], "val_shards": data[val], "test_shards": data[7]}
        settings = shards | {"batch_size": 4, "num_workers": 2}
        return {"folder": tmp_path / name, "data": settings, "family": family, **options}

    seven = run("seven", 7, stages=["validate", "test", "predict"])
    launch(world, [run("whole", look_first=True), seven, run("killed", kill_at=5)], killed=True)
    launch(world, [run("resumed", ckpt=tmp_path / "killed/step=5.ckpt", seed=99)])
    whole, steps = noted(tmp_path / "whole", "step"), 101 // (4 * world)
    assert list(map(len, whole)) == [2 * steps] * world
    assert len(set(seen(tmp_path / "whole", slice(steps)))) == steps * 4 * world
    assert noted(tmp_path / "whole", "mean") == [[pytest.approx(50, abs=1e-5)] * 2] * world
    assert noted(tmp_path / "seven", "mean") == [[pytest.approx(3, abs=1e-6)]] * world
    halves = zip(
        noted(tmp_path / "killed", "step"), noted(tmp_path / "resumed", "step"), strict=True
    )
    assert [before + after for before, after in halves] == whole
    assert noted(tmp_path / "resumed", "weight") == noted(tmp_path / "whole", "weight")


def test_means_over_uneven_ranks_are_exact_or_refused(data, tmp_path):
    """Of three samples, one rank has a single batch and the other has two."""

    def run(name, count=7, **options):
        settings = {"val_shards": data[count], "batch_size": count // 2, "num_workers": 0}
        return {"folder": tmp_path / name, "data": settings, "stages": ["validate"] * 2, **options}

    launch(2, [run("seven"), run("three", 3), run("hook", 3, log_in_hook=True)])
    assert noted(tmp_path / "seven", "mean") == [[pytest.approx(3)] * 2] * 2
    assert noted(tmp_path / "three", "mean") == [[pytest.approx(1)] * 2] * 2
    errors = noted(tmp_path / "hook", "error")
    assert len(errors) == 2 and all("batch_size=float" in error for [error] in errors)


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_on_three(data, tmp_path):
    def run(name, batch_size, shuffle, **options):
        shards = {"train_shards": data[60], "val_shards": data[7], "num_workers": 0}
        settings = shards | {"batch_size": batch_size, "shuffle": shuffle, "shuffle_window": 1}
        trainer = {"max_epochs": 1}
        return {
            "folder": tmp_path / f"{name}-{shuffle}",
            "data": settings,
            "trainer": trainer,
            **options,
        }

    def resumes(name, batch_size):
        return [run(name, batch_size, s, ckpt=tmp_path / f"two-{s}/step=4.ckpt") for s in shuffles]

    shuffles = ("global", "window")
    launch(2, [run("two", 3, shuffle) for shuffle in shuffles])
    launch(1, resumes("one", 6))
    launch(3, resumes("three", 2) + resumes("larger", 4) + resumes("smaller", 1))
    for shuffle in shuffles:
        before = seen(tmp_path / f"two-{shuffle}", slice(4))
        for name in ("one", "three", "larger", "smaller"):
            folder = tmp_path / f"{name}-{shuffle}"
            assert sorted(map(int, before + seen(folder))) == list(range(60))
            assert len(noted(folder, "mean")[0]) == 1
            warned = any(
                "global batch size of 6" in text for text in noted(folder, "warnings")[0][0]
            )
            assert warned == (name in ("larger", "smaller"))


def test_streamed_ranks_that_yield_unequal_amounts(data, tmp_path):
    def run(name, size=None, **options):
        shards = {"train_shards": data[60], "val_shards": data[101], "train_size": size}
        settings = shards | {"batch_size": 2, "num_workers": 2}
        return {"folder": tmp_path / name, "data": settings, "chain": "uneven", **options}

    empty = run("empty", eval_chain="low_keys", stages=["validate"])
    resumed = run("resumed", ckpt=tmp_path / "free/step=4.ckpt")
    launch(3, [run("free", eval_chain="uneven"), run("sized", 48), resumed, empty])
    free = noted(tmp_path / "free", "step")
    assert list(map(len, free)) == [16] * 3
    assert len(set(seen(tmp_path / "free", slice(8)))) == 48
    assert list(map(len, noted(tmp_path / "sized", "step"))) == [16] * 3
    assert noted(tmp_path / "resumed", "step") == [rank[4:] for rank in free]
    errors = noted(tmp_path / "empty", "error")
    assert len(errors) == 3 and all("no sample on rank 1" in error for [error] in errors)


@pytest.mark.parametrize(
    ("family", "workers"), [("pytorch_lightning", "fork"), ("lightning.pytorch", "spawn")]
)
def test_ddp_spawn(data, tmp_path, family, workers):
    settings = {"train_shards": data[60], "val_shards": data[7], "batch_size": 5, "num_workers": 1}
    settings |= {
        "persistent_workers": True,
        "multiprocessing_context": workers,
        "test_shards": data[7],
    }
    stages = ["fit", "validate", "test", "predict"]
    launch(
        2,
        [{"folder": tmp_path / "run", "data": settings, "family": family, "stages": stages}],
        "ddp_spawn",
    )
    assert sorted(map(int, seen(tmp_path / "run", slice(6)))) == list(range(60))
    assert noted(tmp_path / "run", "mean") == [[pytest.approx(3)] * 3] * 2
    assert not noted(tmp_path / "run", "error")[0]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_bare_loaders_are_divided_once_and_resume(data, tmp_path, strategy):
    def run(name, **options):
        settings = {"train_shards": data[60], "val_shards": data[7], "batch_size": 5}
        settings["num_workers"] = 0
        return {"folder": tmp_path / name, "data": settings, "bare": True, **options}

    launch(2, [run("whole")], strategy)
    launch(2, [run("resumed", ckpt=tmp_path / "whole/step=4.ckpt", seed=9)], strategy)
    whole = noted(tmp_path / "whole", "step")
    assert sorted(map(int, seen(tmp_path / "whole", slice(6)))) == list(range(60))
    assert noted(tmp_path / "whole", "mean") == [[pytest.approx(3)] * 2] * 2
    assert noted(tmp_path / "resumed", "step") == [rank[4:] for rank in whole]
