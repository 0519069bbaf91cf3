"""Torch takes seconds to import, so what does not need it must not import it."""

import numpy as np
import pytest

from ocl_data import derive, open_shards, update, write_shards
from tests.support.data import python

NO_TORCH = "\nimport sys; assert 'torch' not in sys.modules, 'torch was imported'"


@pytest.fixture
def split(tmp_path):
    image = np.zeros((16, 16, 3), np.uint8)
    write_shards(({"__key__": str(n), "image": image, "x": n} for n in range(3)), tmp_path)
    derive(tmp_path, "twice", lambda sample: {"y": 2 * sample["x"]}, fields=["x"])
    return tmp_path


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        (["info"], "Column twice: y"),
        (["stats"], "of 768 pixels"),
        (["log"], "derive twice"),
        (["get", "1"], "Sample 1 is in"),
        (["verify"], "0 of 2 shard(s) are damaged"),
    ],
)
def test_a_command_that_reads_a_folder_of_shards(split, words, printed):
    program = (
        "from ocl_data.cli import main\ntry: main()\nexcept SystemExit as e: assert not e.code"
    )
    result = python("-c", program + NO_TORCH, words[0], split, *words[1:])
    assert result.returncode == 0 and printed in result.stdout, result.stderr


def test_dropping_a_column_and_compacting(split):
    update(split, remove=["0"])
    program = (
        "from ocl_data import compact, derive, drop_column, update\n"
        f"drop_column({str(split)!r}, 'twice')\n"
        f"assert compact({str(split)!r}) > 0"
    )
    result = python("-c", program + NO_TORCH)
    assert result.returncode == 0, result.stderr
    assert open_shards(split).fields == ["image", "x"]


def test_an_update_works_where_torch_cannot_be_imported(split):
    """It writes tars with webdataset, which imports torch if it can."""
    program = "import sys; sys.modules['torch'] = None; import ocl_data\n"
    result = python("-c", program + f"ocl_data.update({str(split)!r}, remove=['0'])")
    assert result.returncode == 0, result.stderr
    assert [sample["y"] for sample in open_shards(split)] == [2, 4]
