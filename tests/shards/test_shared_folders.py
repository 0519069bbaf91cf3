"""Splits among other files, behind symbolic links, and in mirrors that never delete."""

import errno
import os
import shutil

import msgspec
import pytest
from msgspec.structs import replace

import ocl_data
from ocl_data import compact, open_shards
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.write import ownership
from ocl_data.storage.store import Store
from tests.support.data import ROOT, snapshot
from tests.support.stepping import Stepped, is_change


def write(url, first=0):
    samples = [{"__key__": str(n), "x": first + n} for n in range(4)]
    return ocl_data.write_shards(samples, url, samples_per_shard=2, overwrite=True)


def update(url, value=99):
    return ocl_data.update(url, [{"__key__": "1", "x": value}])


def derive(url, factor=2):
    return ocl_data.derive(url, "c", lambda sample: {"y": factor * sample["x"]}, fields=["x"])


def values(url, field="x"):
    return [sample[field] for sample in open_shards(url, fields=[field])]


def history(url):
    return manifest.history(Store(), str(url), manifest.require(Store(), str(url)))


def as_released(url, **changed):
    """Give the changed versions the form that the first release wrote."""
    for path in [url / manifest.NAME, *url.glob("versions/*")]:
        if (found := manifest.parse(path.read_bytes(), "")).time:
            path.write_bytes(manifest.dump(replace(found, parent=msgspec.UNSET, **changed)))


def sync(source, mirror):
    shutil.copytree(source, mirror, dirs_exist_ok=True)


def test_writers_leave_the_users_files_and_nested_splits(tmp_path):
    url, clean = tmp_path / "split", tmp_path / "clean"
    for nested in ("versions/v1", "columns/other", "changes/old"):
        write(url / nested, 10)
        update(url / nested)
    write(url / "columns/begun")
    (url / "columns/begun" / manifest.NAME).unlink()
    mine = ["versions/labels.csv", "versions/7.json", "versions/202401.json", "changes/log.md"]
    mine += ["columns/schema.json", "columns/c/notes.tar", ".unfinished/todo", ".tmp-mine"]
    for path in [*mine, f"columns/begun/{manifest.STARTED}"]:
        (url / path).parent.mkdir(exist_ok=True)
        (url / path).write_text("mine")
    before = snapshot(url)
    for step in (write, compact, derive, update, derive, compact, write):
        step(url)
        assert before.items() <= snapshot(url).items()
    write(clean)
    assert snapshot(url) == before | snapshot(clean)
    with pytest.raises(ConfigError, match="holds another split"):
        ocl_data.derive(url, "other", lambda sample: {"y": 1})


@pytest.mark.parametrize("name", ["format-1", "release-c4cb781/split"])
def test_the_files_of_the_first_release_count_as_own(name):
    files = Store().sizes(str(ROOT / "tests/fixtures" / name))
    assert files.keys() - ownership.own_files(files) == {manifest.NAME}


def test_compact_with_tars_that_are_relative_links(tmp_path):
    write(url := tmp_path / "split")
    update(url)
    derive(url)
    (blobs := tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(url.rglob("*.tar"))):
        path.symlink_to(os.path.relpath(path.rename(blobs / str(number)), path.parent))
    before = snapshot(blobs)
    compact(url)
    assert (values(url), values(url, "y")) == ([0, 99, 2, 3], [0, 198, 4, 6])
    assert snapshot(blobs) == before


@pytest.mark.parametrize("other_disk", [False, True])
@pytest.mark.parametrize("link", ["columns", "columns/c", "changes"])
def test_compact_frees_a_linked_folder(tmp_path, monkeypatch, link, other_disk):
    url, plain, big, rename = tmp_path / "split", tmp_path / "plain", tmp_path / "big", os.replace

    def within_one_disk(source, target):
        if len({os.path.realpath(path).startswith(str(big)) for path in (source, target)}) > 1:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    if other_disk:
        monkeypatch.setattr(os, "replace", within_one_disk)
    big.mkdir()
    (url / link).parent.mkdir(parents=True)
    (url / link).symlink_to(big)
    for step in (write, derive, update, update, derive):
        step(url), step(plain)
    assert compact(url) == compact(plain) > 0
    assert len(snapshot(big)) == len(snapshot(plain / link))
    assert values(url, "y") == [0, 198, 4, 6]
    write(url)
    assert not snapshot(big)


def test_a_linked_folder_keeps_the_files_of_other_splits(tmp_path):
    train, val, copy, big = (tmp_path / name for name in ("train", "val", "copy", "big"))
    big.mkdir()
    for url in (train, val):
        write(url)
        (url / "columns").symlink_to(big)
        derive(url)
    update(train)
    shutil.copytree(train, copy, ignore=shutil.ignore_patterns("changes", "columns"))
    (copy / "changes").symlink_to(train / "changes")
    write(copy)
    assert values(train) == [0, 99, 2, 3]
    compact(train)
    assert values(val, "y") == [0, 2, 4, 6]


@pytest.mark.parametrize("updates", [0, 1])
@pytest.mark.parametrize(("released", "first"), [(False, 0), (False, 10), (True, 10)])
def test_a_mirror_that_never_deletes_serves_the_new_split(tmp_path, released, first, updates):
    url, mirror = tmp_path / "split", tmp_path / "mirror"
    write(url)
    old = [update(url, value) for value in (97, 98, 99)]
    if released:
        as_released(url)
    sync(url, mirror)
    write(url, first)
    for _ in range(updates):
        update(url, 50)
    sync(url, mirror)
    assert values(mirror) == values(url) and history(mirror) == history(url)
    with pytest.raises(DataError, match="holds other data"):
        open_shards(mirror, fingerprint=old[-1])
    compact(mirror)
    assert values(mirror) == values(url)


def test_left_over_versions_never_show_while_a_mirror_is_changed(tmp_path):
    url, mirror = tmp_path / "split", tmp_path / "mirror"
    write(url), update(url), as_released(url), sync(url, mirror)
    write(url, 10), sync(url, mirror)
    with Stepped(lambda folder: update(folder, 50), str(mirror)) as run:
        while not run.run(until=is_change).run(1).outcome:
            assert values(mirror) in ([10, 11, 12, 13], [10, 50, 12, 13])
    assert run.outcome == "done" and values(mirror) == [10, 50, 12, 13]


def test_history_holds_only_ancestors(tmp_path):
    url, other = tmp_path / "split", tmp_path / "other"
    write(url), update(url, 98), update(url), write(other, 10)
    shutil.copy(other / manifest.NAME, url / manifest.version_path(1))
    assert [version.version for version in history(url)] == [2, 3]


@pytest.mark.parametrize("published", [1, 2, 3])
def test_versions_that_the_first_release_did_not_publish_are_followed(tmp_path, published):
    url = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "split")
    expected = history(url)
    shutil.copy(url / manifest.version_path(published), url / manifest.NAME)
    assert history(url) == expected and len(expected) == 4


def test_such_a_version_is_followed_although_its_clock_was_behind(tmp_path):
    write(tmp_path), update(tmp_path), derive(tmp_path), as_released(tmp_path)
    late = replace(history(tmp_path)[-1], time="2001-01-01T00:00:00.000000+00:00")
    (tmp_path / manifest.version_path(3)).write_bytes(manifest.dump(late))
    shutil.copy(tmp_path / manifest.version_path(2), tmp_path / manifest.NAME)
    assert values(tmp_path, "y") == [0, 198, 4, 6]


def test_a_chained_url_is_refused_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="chained URL"):
        write(f"simplecache::file://{tmp_path}/split")
    assert not list(tmp_path.iterdir())
