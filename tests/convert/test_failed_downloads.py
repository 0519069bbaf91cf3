"""A download that fails stops only the splits that need it."""

import dataclasses
from typing import ClassVar

import pytest

from ocl_data import open_shards
from ocl_data.convert import registry
from ocl_data.convert.source import Download, Job, Source
from ocl_data.errors import ConfigError
from tests.convert.test_download import ARCHIVE, FILE, PAGE
from tests.support.data import cli


class First(Source):
    name, splits, also, raw_folder = "first", ("test", "train"), ("second",), "first"
    files: ClassVar[dict] = {}

    def downloads(self, split):
        return self.files[split]

    def jobs(self, raw, splits):
        for split in splits:
            found = raw.open(self.files[split][0])
            yield Job.of(split, found.list, lambda p: {"__key__": p[-1], "x": 1}, found.stamp())


class Second(First):
    name, also = "second", ()


@pytest.fixture
def hosts(serve, tmp_path, monkeypatch):
    """Two servers with both files. `train` is on the second, and `test` on the first."""
    monkeypatch.setattr(registry, "_candidates", lambda: {"first": [First], "second": [Second]})
    monkeypatch.setenv("OCL_DATA_RETRIES", "1")
    monkeypatch.chdir(tmp_path)
    for host in "ab":
        (tmp_path / host).mkdir()
        for split in First.splits:
            (tmp_path / host / f"{split}.zip").write_bytes(ARCHIVE)
    servers = serve(tmp_path / "a"), serve(tmp_path / "b")
    for split, server in zip(First.splits, servers, strict=True):
        First.files[split] = [dataclasses.replace(FILE, url=f"{server.url}/{split}.zip")]
    return servers


def run(*options, ok=True):
    return cli("convert", "first", "--workers", 0, *options, ok=ok).output


def add_copy(server):
    [file] = First.files["test"]
    First.files["test"] = [dataclasses.replace(file, copies=(f"{server.url}/test.zip",))]


def converted(folder):
    return sorted(f"{p.parent.name} {p.name}" for p in folder.glob("outputs/*/*"))


@pytest.mark.parametrize("fault", [404, 403, 503, "reset", "flip"])
def test_the_other_splits_are_converted(hosts, tmp_path, fault):
    hosts[0].fault = lambda name: fault
    message = run(ok=False)
    assert converted(tmp_path) == ["first train", "second train"]
    assert "Not converted: first test, second test." in message and hosts[0].url in message
    assert f"save it as {tmp_path}/data/first/test.zip" in message
    # Two tries for both sources together. The HTTP client repeats a reset request once by itself.
    assert len(hosts[0].requests) <= (4 if fault == "reset" else 2)
    hosts[0].fault = lambda name: None
    run()
    assert len(open_shards("outputs/second/test")) == 3


def test_a_silent_host_does_not_get_all_retries(hosts, monkeypatch):
    monkeypatch.setenv("OCL_DATA_RETRIES", "10")
    monkeypatch.setenv("OCL_DATA_TIMEOUT", "0.2")
    hosts[0].fault = lambda name: "stall"
    assert "raise OCL_DATA_TIMEOUT" in run("--splits", "test", ok=False)
    assert len(hosts[0].requests) <= 2


def test_a_damaged_archive_in_the_raw_folder_stops_only_its_split(hosts, tmp_path):
    (tmp_path / "data/first").mkdir(parents=True)
    (tmp_path / "data/first/test.zip").write_bytes(PAGE)
    assert "Delete it" in run(ok=False) and "first train" in converted(tmp_path)


@pytest.mark.parametrize("wrong", [PAGE, ARCHIVE[:-1] + b"x"], ids=["page", "content"])
def test_addresses_are_tried_in_turn_and_held_to_one_checksum(hosts, tmp_path, wrong):
    add_copy(hosts[1])
    for server in hosts:
        (server.root / "test.zip").write_bytes(wrong)
    message = run(ok=False)
    assert all(f"{server.url}/test.zip is not the published" in message for server in hosts)
    (hosts[1].root / "test.zip").write_bytes(ARCHIVE)
    run()
    assert (tmp_path / "data/first/test.zip").read_bytes() == ARCHIVE
    with pytest.raises(ConfigError, match="official `checksum`"):
        Download(FILE.url, copies=(FILE.url,))


def test_an_error_page_does_not_cost_the_part_from_another_address(hosts, tmp_path):
    add_copy(hosts[1])
    (hosts[0].root / "test.zip").write_bytes(PAGE)
    (tmp_path / "data/first").mkdir(parents=True)
    (tmp_path / "data/first/test.zip.part").write_bytes(ARCHIVE[:250_000])
    run()
    assert hosts[1].bytes_sent("test.zip") == 1 + len(ARCHIVE) - 250_000


def test_with_a_mirror_no_other_host_is_contacted(hosts):
    add_copy(hosts[1])
    (hosts[0].root / "test.zip").unlink()
    assert "Not converted: first test" in run("--mirror", hosts[0].url, ok=False)
    assert not hosts[1].requests


def test_every_file_to_get_by_hand_is_named(hosts, tmp_path):
    url = hosts[0].url
    First.files["test"] = [
        Download(f"{url}/x.zip", by_hand="its page"),
        Download(f"{url}/y.zip", login="its portal"),
    ]
    message = run(ok=False)
    assert f"by hand: get it at its page and save it as {tmp_path}/data/first/x.zip" in message
    assert f"login: get it at its portal and save it as {tmp_path}/data/first/y.zip" in message
    assert not hosts[0].requests and "first train" in converted(tmp_path)
