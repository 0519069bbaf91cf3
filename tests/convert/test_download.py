import dataclasses
import gzip
import hashlib
import io
import shutil
import zipfile
from dataclasses import dataclass
from importlib.metadata import EntryPoint

import numpy as np
import pytest

from ocl_data import open_shards
from ocl_data.convert import files, registry
from ocl_data.convert.source import Download, Job, Source, option
from ocl_data.errors import DataError
from tests.support.data import convert, make_tar
from tests.support.records import framed


def _archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number in range(3):
            archive.writestr(
                zipfile.ZipInfo(f"noise/{number}"), np.random.default_rng(number).bytes(100_000)
            )
    return file.getvalue()


ARCHIVE = _archive()
FILE = Download(
    "http://127.0.0.1:9/pub/noise.zip",
    len(ARCHIVE),
    f"sha256:{hashlib.sha256(ARCHIVE).hexdigest()}",
)


@dataclass(frozen=True)
class Noise(Source):
    """Another package's source."""

    name, splits = "noise", ("train",)
    tag: str = option("a", "Added to every sample.")

    def downloads(self, split):
        return [FILE]

    def jobs(self, raw, splits):
        found = raw.open(FILE)
        yield Job.of(
            "train",
            found.list,
            lambda p: {"__key__": p[-1], "bin": found.read(p), "tag": self.tag},
            found.stamp(),
        )


@pytest.fixture
def options(serve, tmp_path, monkeypatch):
    entry = EntryPoint("noise", f"{__name__}:Noise", registry.ENTRY_POINT)
    monkeypatch.setattr(registry, "entry_points", lambda group: [entry] * (group == entry.group))
    registry._candidates.cache_clear()
    (tmp_path / "site/pub").mkdir(parents=True)
    (tmp_path / "site/pub/noise.zip").write_bytes(ARCHIVE)
    server = serve(tmp_path / "site")
    yield server, {"mirror": server.url, "raw": tmp_path / "raw", "out": tmp_path / "out"}
    registry._candidates.cache_clear()


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_are_survived(options, ranges):
    (server, given), faults = options, iter([None, "cut", 503, "reset", "cut"])
    server.ranges, server.fault = ranges, lambda name: next(faults, None)
    convert("noise", **given, tag="b")
    assert [sample["tag"] for sample in open_shards(given["out"] / "noise/train")] == ["b"] * 3
    assert [path.name for path in given["raw"].iterdir()] == ["noise.zip"]
    assert not ranges or server.bytes_sent(".zip") < 1.8 * len(ARCHIVE)


def test_an_interrupted_download_goes_on_where_it_stopped(options):
    server, given = options
    given["raw"].mkdir()
    (given["raw"] / "noise.zip.part").write_bytes(ARCHIVE[:250_000])
    convert("noise", **given)
    assert server.bytes_sent(".zip") == 1 + len(ARCHIVE) - 250_000


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(ARCHIVE[:-1] + b"x", "its sha256 is"), (ARCHIVE[:9], "has 9 bytes")],
    ids=["content", "size"],
)
def test_a_wrong_file_is_refused(options, wrong, message):
    server, given = options
    (server.root / "pub/noise.zip").write_bytes(wrong)
    assert message in convert("noise", False, **given)
    assert not any(given["raw"].iterdir()) and not given["out"].exists()


PAGE = b"\n<!DOCTYPE html><html>Down for maintenance</html>"


@pytest.mark.parametrize("known", [{"size": None, "checksum": None}, {"official": False}])
@pytest.mark.parametrize("wrong", [PAGE, b'{"error": 1}', ARCHIVE[:-99]], ids=lambda d: d[:9])
def test_an_error_page_is_not_kept_for_want_of_a_checksum(options, monkeypatch, known, wrong):
    server, given = options
    monkeypatch.setitem(globals(), "FILE", dataclasses.replace(FILE, **known))
    (server.root / "pub/noise.zip").write_bytes(wrong)
    assert "It was discarded" in convert("noise", False, **given)
    assert not any(given["raw"].iterdir())
    (server.root / "pub/noise.zip").write_bytes(ARCHIVE)
    convert("noise", **given)
    assert len(open_shards(given["out"] / "noise/train")) == 3


def test_a_download_must_look_like_what_its_name_says(tmp_path):
    make_tar(path := tmp_path / "file.part", {"a": b"x"})
    sound = {
        "a.tar": path.read_bytes(),
        "a.tar.gz": gzip.compress(path.read_bytes()),
        "a.tfrecords-00000-of-00100": gzip.compress(framed([b"record"])),
        "empty.tfrecords": b"",
        "a.json": b"{}",
    }
    for name, data in sound.items():
        path.write_bytes(data)
        assert files.wrong_format(path, name) is None
        for wrong in [PAGE] if name == "a.json" else [PAGE, b"<Error>SlowDown</Error>"]:
            path.write_bytes(wrong)
            assert files.wrong_format(path, name), (name, wrong)


def test_free_disk_is_checked_first(options, monkeypatch):
    server, given = options
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "GB free" in convert("noise", False, **given) and not server.requests


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "a/../../escaped", "..\\escaped"])
def test_no_member_lands_outside_its_folder(tmp_path, name):
    make_tar(tmp_path / "raw/a.tgz", {name: b"x"}, "w:gz")
    with pytest.raises(DataError, match="outside"):
        files.unpack(tmp_path / "raw/a.tgz", ["*"])
    assert not list(tmp_path.rglob("escaped"))
