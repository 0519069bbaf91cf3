"""Streamed ranks with unequal amounts of data take equal steps, and no sample twice."""

import itertools
import json
import multiprocessing

import pytest
import torch.distributed as dist

from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule

WORLD, SAMPLES = 3, 60


def sparse_at_first(samples):
    """In stored order, the three ranks keep 2, 10 and 20 samples."""
    return (one for one in samples if one["n"] % (10, 2, 1)[one["n"] // 20] == 0)


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


def run_rank(rank, folder):
    def loader(state=None, **place):
        steps = [T.Stream(sparse_at_first, ["n"])]
        options = {"batch_size": 2, "num_workers": 0, "shuffle_train": False} | place
        made = WebdatasetDataModule(folder / "split", train_transforms=steps, **options)
        found = made.train_dataloader()
        if state:
            found.load_state_dict(state)
        return found

    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=WORLD)
    found = {"whole": numbers(loader())}
    list(itertools.islice(stopped := loader(), 3))
    found["resumed"] = numbers(loader(state := stopped.state_dict()))
    released = {n: v for n, v in state.items() if n not in ("selection", "keys_taken")}
    old = loader(released | {"version": 2})
    found["old"] = numbers(itertools.islice(old, 2))
    again = loader(old.state_dict())
    found["old"] += numbers(again)
    found["after old"] = numbers(again)
    found["one model"] = numbers(loader(rank=min(rank, 1), world_size=2))
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_a_rank_that_runs_out_is_given_the_batches_of_others(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write_shards(({"n": n} for n in range(SAMPLES)), tmp_path / "split")
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=run_rank, args=(rank, tmp_path), daemon=True)
        for rank in range(WORLD)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * WORLD
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(WORLD)]
    seen = [n for rank in ranks for batch in rank["whole"] for n in batch]
    assert len(seen) == len(set(seen)) == 30  # Of 32, in steps of 6.
    for rank in ranks:
        assert len(rank["whole"]) == 5 and rank["resumed"] == rank["whole"][3:]
        assert len(rank["old"]) == 7 and rank["after old"] == rank["whole"]
    assert ranks[2]["old"] == [[n, n + 1] for n in range(46, 60, 2)]
    first, second, its_twin = (rank["one model"] for rank in ranks)
    assert second == its_twin and len({n for batch in first + second for n in batch}) == 28
