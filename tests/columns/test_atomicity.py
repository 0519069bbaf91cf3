"""Changes to a split under kills, racing writers and readers."""

import itertools
import multiprocessing
import os
import uuid

import numpy as np
import pytest

import ocl_data
from ocl_data import compact, derive, open_shards, update
from ocl_data.columns.writing import derive_column
from ocl_data.errors import (
    ConflictError,
    OclDataError,
)
from ocl_data.shards import manifest
from ocl_data.storage.store import Store
from tests.support.data import (
    cli,
    double,
    write_numbered,
)


@pytest.fixture(params=["local", pytest.param("minio", marks=pytest.mark.slow)])
def fresh(request, tmp_path):
    """Makes a new split with one column."""
    root = (
        tmp_path if request.param == "local" else request.getfixturevalue("minio") and "s3://bucket"
    )

    def make(column=True):
        url = write_numbered(f"{root}/{uuid.uuid4().hex}", 6, 3)
        if column:
            derive(url, "c", double, fields=["x"])
        return url

    return make


def content(url):
    return repr(
        [
            {k: np.asarray(v).tolist() for k, v in s.items()}
            for s in open_shards(url, fields=["x", "double"])
        ]
    )


def killed_at(moment, change, url):
    """SIGKILL just before or after the nth write to storage. False if the change got through."""

    def run():
        count = itertools.count()

        def tick():
            if next(count) == moment:
                os.kill(os.getpid(), 9)

        for name in ("publishing", "move", "copy", "remove"):
            original = getattr(Store, name)
            setattr(Store, name, lambda *args, call=original: tick() or call(*args))
        change(url)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(60)
    assert process.exitcode in (0, -9)
    return process.exitcode != 0


def removed(url):
    update(url, [{"__key__": "1", "label": 5}], remove=["4"], merge=True)


CHANGES = {
    "derive": (None, lambda url: derive(url, "c", lambda s: {"double": 3 * s["x"]}, fields=["x"])),
    "update": (None, removed),
    "compact": (removed, compact),
    "write again": (
        None,
        lambda url: ocl_data.write_shards(
            ({"x": n, "double": n} for n in range(4)), url, samples_per_shard=3, overwrite=True
        ),
    ),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", CHANGES)
def test_a_kill_at_each_stage_leaves_the_old_split_or_the_new(fresh, name):
    prepare, change = CHANGES[name]

    def start():
        url = fresh()
        return (prepare and prepare(url)) or url

    url = start()
    old = content(url)
    change(url)
    new = content(url)
    for moment in itertools.count():
        if not killed_at(moment, change, url := start()):
            break
        assert content(url) in (old, new)
        if content(url) != new or name == "compact":
            change(url)
        assert content(url) == new
        cli("verify", url)
    assert moment >= 6


def test_a_first_change_that_was_killed_does_not_block_the_next(fresh):
    url, store = fresh(column=False), Store()
    store.write(f"{url}/{manifest.version_path(1)}", store.read(f"{url}/{manifest.NAME}"))
    removed(url)
    assert len(open_shards(url)) == 5


def test_a_change_during_a_derive(fresh):
    def meanwhile(other):
        return lambda sample: (sample["__key__"] == "0" and other() and None) or {"y": 1}

    url = fresh()
    derive(url, "y", meanwhile(lambda: derive(url, "z", lambda sample: {"z": 2})), fields=["x"])
    assert open_shards(url).fields == ["double", "label", "x", "y", "z"]
    same_field = meanwhile(lambda: derive(url, "z", lambda sample: {"y": 2}))
    url = fresh()
    with pytest.raises(ConflictError, match="Run it again"):
        derive(url, "y", same_field, fields=["x"])
    for other in (removed, compact):
        url = fresh()
        with pytest.raises(ConflictError, match="Run it again"):
            derive(url, "y", meanwhile(lambda: other(url)), fields=["x"])  # noqa: B023
        assert "y" not in open_shards(url).fields and content(url)


def test_a_refresh_of_a_column_that_was_derived_anew_meanwhile(fresh, monkeypatch):
    def overtaken(*args):
        monkeypatch.setattr("ocl_data.columns.derive.derive_column", derive_column)
        derive(url, "c", lambda sample: {"double": 3 * sample["x"]}, fields=["x"])
        update(url, [{"__key__": "1", "x": np.ones(3)}], merge=True)
        return derive_column(*args)

    derive(url := fresh(), "c", double, fields=["x"], version="v1")
    update(url, [{"__key__": "1", "x": np.zeros(3)}], merge=True)
    monkeypatch.setattr("ocl_data.columns.derive.derive_column", overtaken)
    derive(url, "c", double, refresh=True, version="v1")
    assert all((sample["double"] == 2 * sample["x"]).all() for sample in open_shards(url))


def test_racing_writers_lose_no_acknowledged_update(fresh):
    def write(number):
        for _ in range(50):
            try:
                update(url, [{"__key__": str(number), "label": 100 + number}], merge=True)
                return
            except ConflictError:
                continue

    url = fresh()
    writers = [
        multiprocessing.get_context("fork").Process(target=write, args=(n,)) for n in range(4)
    ]
    for action in ("start", "join"):
        for writer in writers:
            getattr(writer, action)(*([100] if action == "join" else []))
    assert [sample["label"] for sample in open_shards(url)] == [100, 101, 102, 103, 1, 2]


def test_a_reader_gets_the_data_that_it_started_with_or_an_error(fresh):
    url = fresh()
    early, late = open_shards(url, fields=["label"]), open_shards(url, fields=["label"])
    removed(url)
    assert [sample["label"] for sample in early] == [0, 1, 2] * 2
    compact(url)
    with pytest.raises(OclDataError, match="open it again"):
        list(late)
