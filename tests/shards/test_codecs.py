import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import ocl_data
from ocl_data import open_shards, write_shards
from tests.support.data import assert_same

ROOT = Path(__file__).parents[2]


def use_the_toy_encoding(folder):
    """Runs in a copy of the package that has the toy encoding."""
    videos = np.random.default_rng(0).integers(0, 256, (3, 11, 8), np.uint8)
    samples = [{"__key__": str(n), "video.diff": video} for n, video in enumerate(videos)]
    write_shards(samples, folder / "ours", frame_fields=["video"])
    shutil.copytree(folder / "ours", folder / "updated")
    ocl_data.update(folder / "updated", [samples[0] | {"note": "new"}])  # Copies the others.
    (folder / "foreign").mkdir()
    shutil.copy(folder / "ours/shard-000000.tar", folder / "foreign")

    for name in ("ours", "updated", "foreign"):
        shards = open_shards(folder / name, fields=["video"], cache_dir=folder / "cache")
        assert np.array_equal([sample["video"] for sample in shards], videos)
        assert np.array_equal([sample["video"] for sample in shards.metadata("video")], videos)
        assert shards.metadata("video.shape")[2]["video.shape"] == (11, 8)
        assert shards._catalog.shapes("video").framed
        for frames, needed in [(range(5, 7), 3), (range(8, 9), 1), (range(9, -1, -3), 10)]:
            fetch = shards._reader.fetch(np.array([2]), [frames], ["video"])
            assert sum(map(len, fetch.read(0)[0])) == needed * 8
            assert np.array_equal(fetch.sample(0)["video"], videos[2, frames])


def test_a_new_encoding_takes_one_file_and_one_line(tmp_path):
    package = shutil.copytree(Path(ocl_data.__file__).parent, tmp_path / "ocl_data")
    shutil.copy(Path(__file__).with_name("toy_codec.py"), package / "shards/codecs/toy.py")
    with (package / "shards/codecs/__init__.py").open("a") as file:
        file.write("from ocl_data.shards.codecs import toy\n")
    code = f"from {__name__} import *; use_the_toy_encoding(Path.cwd())"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True, timeout=120)


def test_a_view_reads_when_pickled(tmp_path):
    sample = {"__key__": "0", "depth": np.arange(900.0), "note": "a"}
    write_shards([sample], tmp_path)
    assert_same(pickle.loads(pickle.dumps(open_shards(tmp_path)))[0], sample)
