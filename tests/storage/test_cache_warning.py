"""The warning about a cache that is too small."""

import re

import pytest

from ocl_data.datasets import WebdatasetDataModule
from tests.support.data import write_numbered
from tests.support.server import Server


def test_sizes_far_below_a_gigabyte_are_not_rounded_to_zero(tmp_path, caplog):
    write_numbered(tmp_path / "split", 40)
    size = sum(path.stat().st_size for path in (tmp_path / "split").glob("*.tar"))
    server, cache = Server(tmp_path), {"cache_dir": tmp_path / "cache", "cache_size": size // 2}
    try:
        list(WebdatasetDataModule(f"{server.url}/split", num_workers=0, **cache).train_dataloader())
    finally:
        server.stop()
    shown = [float(number) * 1e9 for number in re.findall(r"\((\S+) GB\)", caplog.text)[:2]]
    assert shown == pytest.approx([size, size / 2], rel=1e-3)
