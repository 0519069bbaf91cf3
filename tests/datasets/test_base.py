import runpy
import sys

import pytest
import pytorch_lightning

from ocl_data.datasets import base


@pytest.mark.parametrize("file", ["lightning.py", "lightning/__init__.py"])
def test_a_users_own_lightning_module_is_neither_run_nor_taken_for_the_package(
    tmp_path, monkeypatch, file
):
    assert base._has_lightning_package()
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightning")
    assert runpy.run_path(base.__file__)["DataModule"] is pytorch_lightning.LightningDataModule
