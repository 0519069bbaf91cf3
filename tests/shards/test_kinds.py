import pytest

from ocl_data import compact, open_shards, update, write_shards
from ocl_data.errors import ConfigError
from ocl_data.types import Kind
from tests.support.data import numbered, snapshot


@pytest.mark.parametrize("text", ["image", "ids:void=255", "planes:background", "flow:of=video"])
def test_a_kind_reads_back_from_its_text(text):
    assert str(Kind.parse(text)) == text


@pytest.mark.parametrize("text", ["mask", "ids:255", "image:void=1", "planes:", "flow:of="])
def test_a_wrong_kind_is_refused_before_anything_is_written(text, tmp_path):
    with pytest.raises(ConfigError, match="kind"):
        write_shards(numbered(2), tmp_path / "split", kinds={"x": text})
    assert not (tmp_path / "split").exists()


def test_kinds_change_neither_the_tars_nor_the_fingerprint(tmp_path):
    plain, declared = tmp_path / "plain", tmp_path / "declared"
    fingerprint = write_shards(numbered(4), plain)
    assert write_shards(numbered(4), declared, kinds={"label": "label"}) == fingerprint
    assert snapshot(plain)["shard-000000.tar"] == snapshot(declared)["shard-000000.tar"]
    assert open_shards(plain).kinds == {}
    assert open_shards(declared).kinds == {"label": "label", "x": "array"}


def test_kinds_outlast_an_update_and_compaction(tmp_path):
    write_shards(numbered(4), tmp_path, kinds={"label": "label"})
    update(tmp_path, [{"__key__": "1", "label": 7}], merge=True)
    compact(tmp_path)
    assert open_shards(tmp_path).kinds["label"] == "label"
