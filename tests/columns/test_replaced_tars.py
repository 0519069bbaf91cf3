"""A precomputed column does not hide that another program has written its tars anew."""

import io
import os
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner

from ocl_data import precompute
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.cli import main
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError


def write_tar(path, side, level):
    np.save(data := io.BytesIO(), np.full((side, side, 3), level, np.uint8))
    with tarfile.open(path, "w") as tar:
        (member := tarfile.TarInfo("a.image.npy")).size = data.tell()
        tar.addfile(member, io.BytesIO(data.getvalue()))


@pytest.mark.parametrize("side", [64, 96])
def test_old_pictures_are_not_loaded(tmp_path, caplog, side):
    def data():
        steps = [T.SimpleTransform({"image": P.PrepareImage(4, normalize=False)}, False)]
        return WebdatasetDataModule(tmp_path, train_transforms=steps, batch_size=1, num_workers=0)

    def level():
        [batch] = data().train_dataloader()
        return batch["image"].max()

    write_tar(tar := tmp_path / "shard-0.tar", 64, 1)
    assert CliRunner().invoke(main, ["index", str(tmp_path)]).exit_code == 0
    assert precompute(data())
    os.utime(tar)  # As a copy of the folder may.
    assert level() == 1 and "does not use" not in caplog.text
    write_tar(tar, side, 2)
    with pytest.raises(DataError, match="replaced since it was indexed"):
        level()
    assert CliRunner().invoke(main, ["index", str(tmp_path)]).exit_code == 0
    assert level() == 2
