"""Small data and comparisons that many tests use."""

import hashlib
import io
import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import ocl_data
from ocl_data.cli import main

ROOT = Path(__file__).parents[2]


def absent(reason):
    (pytest.fail if os.environ.get("OCL_DATA_REQUIRE_ALL") else pytest.skip)(reason)


def numbered(count, start=0):
    for number in range(start, start + count):
        yield {"__key__": str(number), "x": np.full(3, number, np.float32), "label": number % 3}


def write_numbered(folder, count, per_shard=10):
    ocl_data.write_shards(numbered(count), folder, samples_per_shard=per_shard)
    return str(folder)


def write_videos(folder, count=6, frames=8, side=16):
    rng = np.random.default_rng(0)
    videos = [
        {
            "video": rng.integers(0, 256, (frames, side, side, 3), np.uint8),
            "segmentations": rng.integers(0, 4, (frames, side, side, 1), np.uint8),
            "label": number % 2,
        }
        for number in range(count)
    ]
    fields = ["video", "segmentations"]
    ocl_data.write_shards(videos, folder, samples_per_shard=4, frame_fields=fields)
    return videos


def jitter(sample):
    """Draws from all three global generators."""
    noise = torch.rand(1).item() + 2 * random.random() + 4 * np.random.rand()
    return sample | {"noise": np.float32(noise)}


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def assert_same(got, wanted, atol=0, path=""):
    """Equal containers, dtypes, shapes and values."""
    both_dicts = isinstance(got, dict) and isinstance(wanted, dict)
    assert both_dicts or type(got) is type(wanted), f"{path}: {type(got)} is not {type(wanted)}"
    if isinstance(wanted, dict):
        assert sorted(got) == sorted(wanted), path
        for name in wanted:
            assert_same(got[name], wanted[name], atol, f"{path}.{name}")
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), path
        for number, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, atol, f"{path}[{number}]")
    elif isinstance(wanted, np.ndarray | torch.Tensor):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), path
        if atol:
            np.testing.assert_allclose(*(np.asarray(x, float) for x in (got, wanted)), 0, atol)
        else:
            np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), path)
    else:
        assert got == wanted, path


def assert_described(value, entry, where=""):
    """Compare with an entry of an `expected.json`."""
    if "arrays" in entry:
        assert sorted(value) == sorted(entry["arrays"]), where
        for name, inner in entry["arrays"].items():
            assert_described(value[name], inner, f"{where}.{name}")
    elif "strings" in entry:
        assert np.asarray(value).tolist() == entry["strings"], where
    elif "sha256" in entry:
        assert (value.dtype.name, list(value.shape)) == (entry["dtype"], entry["shape"]), where
        assert hashlib.sha256(value.tobytes()).hexdigest() == entry["sha256"], where
    else:
        [wanted] = (entry[name] for name in ("value", "json", "text") if name in entry)
        assert value == wanted, where


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def snapshot(folder):
    """Every file below a folder, by checksum."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.md5(p.read_bytes()).hexdigest() for p in files}


def cli(*args, ok=True):
    """Run a command in this process. A failure must be a message and not an exception."""
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert ok in (None, result.exit_code == 0), result.output
    return result


def flags(**options):
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
    return [str(word) for flag, v in pairs for word in ([flag] if v is True else [flag, v])]


def convert(name, ok=True, workers=0, **options):
    """Never contacts an official URL: without a mirror, downloads are off."""
    offline = [] if "mirror" in options else ["--no-download"]
    return cli("convert", name, *offline, *flags(workers=workers, **options), ok=ok).output


def python(*args, timeout=200, env=None, cwd=ROOT, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment,
        cwd=cwd,
        **options,
    )


def picture(height=12, width=16, format="JPEG", mode="RGB", seed=0, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, format, **options)
    return file.getvalue()


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def make_tar(path, members, mode="w", **options):
    """A tar as another program would write it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def foreign_numbered(path, numbers, mode="w"):
    members = [
        (f"{s['__key__']}.{name}", data)
        for number in numbers
        for s in numbered(1, number)
        for name, data in (("label.json", json.dumps(s["label"]).encode()), ("x.npy", npy(s["x"])))
    ]
    return make_tar(path, members, mode)


def stock_samples(folder):
    import webdataset

    tars = sorted(map(str, Path(folder).glob("shard-*.tar")))
    return list(webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8"))


def double(sample):
    return {"double": 2 * sample["x"]}
