"""One writer that fails, runs out of space or was stopped, and what comes after it."""

import errno
import functools
import itertools
import shutil
from pathlib import Path

import fsspec
import msgspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from msgspec.structs import replace

import ocl_data
from ocl_data.errors import ConflictError, StorageError, TransformError
from ocl_data.shards import manifest
from ocl_data.shards.write.turn import TURNS
from ocl_data.storage.store import Store
from tests.support.data import cli, snapshot
from tests.support.stepping import Stepped, is_change
from tests.support.writers import KINDS, Writers, assert_plain_tars_hold_the_split, content, samples


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return Writers(tmp_path_factory.mktemp("writers"))


def tars(url):
    return sorted(path for path in Store().sizes(url) if path.endswith(".tar"))


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_full_disk_a_writer_succeeds_or_changes_nothing(world, kind):
    writer = kind, 0
    old, new = (world.serial("changed", order)[1] for order in ((), (writer,)))
    for room in itertools.count(0, 3):
        made = set()

        def fill(what):
            if what.startswith("write") and len(made.add(what) or made) > room:  # noqa: B023
                raise OSError(errno.ENOSPC, "No space left on device")

        url = world.copy("changed")
        before = tars(url)
        with Stepped(functools.partial(world.write, writer), url, bare=True, fail=fill) as run:
            outcome = run.run().outcome
        if outcome != "done":
            assert isinstance(outcome, OSError) and "No space" in str(outcome)
            assert content(url) == old
            assert kind not in ("write", "update") or tars(url) == before
        world.write(writer if outcome != "done" else ("compact", 0), url)
        assert content(url) == new
        if len({what for what in run.steps if what.startswith("write")}) <= room:
            assert outcome == "done" and room > 0
            break


def test_storage_that_writes_in_place_fills_up(world, monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_DATA_RETRIES", "0")
    writer, put = ("update", 0), MemoryFileSystem.put_file
    old, new = (world.serial("written", order)[1] for order in ((), (writer,)))
    for room in range(7):
        url, count = f"memory://{tmp_path.name}/{room}", itertools.count()
        ocl_data.write_shards(samples(0, 6), url, samples_per_shard=2)

        def half(self, source, target, count=count, room=room):
            if next(count) < room:
                return put(self, source, target)
            self.pipe_file(target, Path(source).read_bytes()[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(MemoryFileSystem, "put_file", half)
            try:
                world.write(writer, url)
            except StorageError:
                assert content(url) == old and room < 6
            else:
                assert content(url) == new and room == 6
        assert not fsspec.filesystem("memory").glob(f"{url}/**/.tmp-*")
        world.write(writer, url)
        assert content(url) == new


@pytest.mark.parametrize("overtaken", [False, True])
@pytest.mark.parametrize("kind", ["update", "write"])
def test_a_commit_whose_answer_is_lost_counts(world, monkeypatch, tmp_path, kind, overtaken):
    monkeypatch.setattr("ocl_data.shards.write.turn._PATIENCE", 0)
    url, move = f"memory://{tmp_path.name}", Store.move
    order = ((kind, 0), ("update", 2))[: 1 + overtaken]
    expected = world.serial("written", order)[1]
    ocl_data.write_shards(samples(0, 6), url, samples_per_shard=2)

    def without_an_answer(self, source, target):
        move(self, source, target)
        if target.endswith(manifest.NAME):
            monkeypatch.setattr(Store, "move", move)
            for other in order[1:]:
                world.write(other, url)
            raise StorageError("timed out")

    monkeypatch.setattr(Store, "move", without_an_answer)
    world.write(order[0], url)
    assert content(url) == expected


@pytest.mark.parametrize("start", ["empty", "changed"])
def test_a_killed_conversion_leaves_no_trace_after_its_rerun(world, start):
    writer, clean = ("convert", 0), world.copy("empty")
    world.write(writer, clean)
    steps = world.steps(start, writer)
    moments = [n for n, what in enumerate(steps) if is_change(what) and ".tmp-" not in what]
    for moment in moments[::3]:
        url = world.copy(start)
        with Stepped(functools.partial(world.write, writer), url) as run:
            run.run(moment)
        is_published = content(url) == content(clean)
        world.write(("convert", 2) if is_published else writer, url)
        assert snapshot(url) == snapshot(clean), steps[moment]


def test_names_that_a_writer_elsewhere_may_still_delete_are_not_relied_on(world, caplog):
    url, clean = world.copy("written"), world.copy("empty")
    world.write(("write", 0), clean)
    with Stepped(functools.partial(world.write, ("write", 1)), url, elsewhere=True) as run:
        assert not run.run(until=lambda what: what == "os.remove /shard-000001.tar").outcome
    world.attempt(("write", 0), url)
    assert f"delete the folder {TURNS}" in caplog.text and content(url) == content(clean)
    assert_plain_tars_hold_the_split(url)
    shutil.rmtree(f"{url}/{TURNS}")
    ocl_data.compact(url)
    assert snapshot(url) == snapshot(clean)


@pytest.mark.parametrize("then", [("compact", 0), ("derive", 0)])
def test_the_files_of_a_failed_derive_go(world, then):
    failed, clean = world.copy("written"), world.copy("written")
    with pytest.raises(TransformError):
        ocl_data.derive(failed, "c", lambda sample: {"y": 1 // (5 - int(sample["x"][0]))})
    assert len(tars(failed)) == 5
    for url in (failed, clean):
        world.write(then, url)
    assert len(snapshot(failed)) == len(snapshot(clean))


def test_index_refuses_what_it_would_misread(world):
    url = world.copy("empty")
    with Stepped(functools.partial(world.write, ("write", 0)), url) as run:
        run.run(until=lambda what: what == "os.rename /shard-000001.tar")
    assert "is being written" in cli("index", url, ok=False).output
    url = world.copy("changed")
    Path(url, manifest.NAME).write_text("damaged")
    assert "Copy versions/000004.json" in cli("index", url, ok=False).output


def test_a_writer_does_not_wait_for_a_lock_for_ever(world, monkeypatch):
    monkeypatch.setenv("OCL_DATA_TIMEOUT", "0.05")
    url = world.copy("written")
    with Stepped(functools.partial(world.write, ("write", 0)), url) as run:
        run.run(until=lambda what: what.endswith(".receipt"))
        with pytest.raises(ConflictError, match="Another process is writing"):
            world.write(("update", 0), url)
        assert run.run().outcome == "done"


def committed_in_versions_only(url, newest):
    released = replace(newest, parent=msgspec.UNSET)
    (url / manifest.version_path(newest.version)).write_bytes(manifest.dump(released))
    shutil.copy(url / manifest.version_path(newest.version - 1), url / manifest.NAME)


def cut_version(url, newest):
    (url / manifest.version_path(newest.version + 1)).write_bytes(manifest.dump(newest)[:500])


def compaction_begun(url, newest):
    begun = replace(newest, version=newest.version + 1, oldest=newest.version + 1, compacting=True)
    begun = replace(begun, parent=msgspec.UNSET)
    for path in (manifest.version_path(begun.version), manifest.NAME):
        (url / path).write_bytes(manifest.dump(begun))


def rewritten_but_not_moved(url, newest):
    shutil.rmtree(url / "versions")
    (url / ".unfinished" / ("0" * 32)).mkdir(parents=True)
    (url / manifest.STARTED).touch()
    shards = []
    for shard, name in zip(newest.base.shards, newest.names, strict=True):
        shards.append(replace(shard, path=f".unfinished/{'0' * 32}/{name}"))
        shutil.copy(url / shard.path, url / shards[-1].path)
    made = manifest.Manifest(replace(newest.base, shards=shards), {}, newest.columns)
    (url / manifest.NAME).write_bytes(manifest.dump(made))


@pytest.mark.parametrize("kind", ["update", "derive", "write", "compact"])
@pytest.mark.parametrize(
    "stop", [committed_in_versions_only, cut_version, compaction_begun, rewritten_but_not_moved]
)
def test_what_a_stopped_writer_of_the_first_release_left_can_be_changed(world, stop, kind):
    url = world.copy("changed")
    stop(Path(url), manifest.load(Store(), url))
    assert content(url) == world.serial("changed", ())[1]
    world.write((kind, 1), url)
    ocl_data.compact(url)
    assert content(url) == world.serial("changed", ((kind, 1),))[1]
    assert_plain_tars_hold_the_split(url)
