"""Raw files that are too large, cut, or not the published ones."""

import tracemalloc
import zipfile

import pytest

from ocl_data.convert.files import Files, unpack
from ocl_data.convert.raw import Download, Raw
from ocl_data.errors import DataError
from ocl_data.shards.limits import LimitError, flags_applied
from tests.support.data import make_tar

MEMBERS = {"small": b"a", "large": bytes(8 << 20)}


def make_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz", "."])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, name):
    make_zip(tmp_path / "a.zip", MEMBERS)
    make_tar(tmp_path / "a.tar", MEMBERS)
    make_tar(tmp_path / "a.tgz", MEMBERS, "w:gz")
    (tmp_path / "large").write_bytes(MEMBERS["large"])
    path = tmp_path / name
    tracemalloc.start()
    try:
        with (
            flags_applied({"member_bytes": 1000}),
            pytest.raises(LimitError, match=r"large.*--limit"),
        ):
            Files(unpack(path, ["*"]) if name == "a.tgz" else path).read("large")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert not list(tmp_path.glob("*unpack*"))


def test_a_tar_that_is_cut_between_members_is_refused(tmp_path):
    make_tar(path := tmp_path / "a.tar", {"a": b"1", "b": b"2"})
    path.write_bytes(path.read_bytes()[:1024])
    with pytest.raises(DataError, match="cut"):
        Files(path).list()


def test_a_download_unlike_a_third_partys_record_is_kept_but_refused(tmp_path, serve):
    make_zip(tmp_path / "a.zip", {"a": b"1"})
    file = Download(f"{serve(tmp_path).url}/a.zip", 5, official=False)
    (raw := Raw(tmp_path / "raw")).fetch([file])
    with pytest.raises(DataError, match=r"instead of 5.*--partial"):
        raw.open(file)
    assert Raw(tmp_path / "raw", partial=True).open(file).read("a") == b"1"
