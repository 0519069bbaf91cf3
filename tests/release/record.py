"""Pins a release: `python -m tests.release.record FOLDER`, with that release installed.

A pinned folder is never written again. A later release gets a folder of its own.
"""

import gzip
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl

import ocl_data
from tests.release import cases
from tests.release.cases import OTHER, PACKED, SPLIT, VIDEOS, module, passes
from tests.support import videos
from tests.support.data import cli

SEED = 7


def samples(numbers):
    for number in numbers:
        yield {
            "__key__": str(number),
            "x": np.float32([number, 1]),
            "label": number % 3,
            "tokens": np.arange(1 + number * 5 % 7),
            "video": np.arange(4 * 12, dtype=np.uint8).reshape(4, 2, 2, 3) + number,
        }


def write_data():
    """Gives the split's fingerprint after each change."""
    options = {"samples_per_shard": 6, "frame_fields": ["video"]}
    ocl_data.write_shards(({"x": s["x"]} for s in samples(range(30, 41))), OTHER)
    Path(PACKED).write_bytes(gzip.compress(Path(OTHER, "shard-000000.tar").read_bytes(), mtime=0))
    return [
        ocl_data.write_shards(samples(range(23)), SPLIT, **options),
        ocl_data.derive(SPLIT, "sums", cases.total, fields=["x"]),
        ocl_data.update(SPLIT, [{"__key__": "4", "x": np.float32([50, 1])}], merge=True),
        ocl_data.derive(SPLIT, "sums", cases.total, refresh=True),
    ]


def _mp4(number):
    """Its frames are stored in RGB, which every version of FFmpeg decodes alike."""
    frames = videos.moving(9 + number % 4, 16, 24, seed=number)
    return videos.encode(frames, codec="libx264rgb", pix_fmt="rgb24")


def contents(shards):
    return [cases.describe(sample | {"__key__": [sample["__key__"]]}) for sample in shards]


def write_videos():
    """Gives the samples of each version, by its fingerprint."""
    with tempfile.TemporaryDirectory() as raw:
        for number in range(6):
            Path(raw, f"{number}.mp4").write_bytes(_mp4(number))
        cli("convert", "videos", "--raw", raw, "--out", VIDEOS)
    column = {"fields": ["video"], "frame_fields": ["levels"]}
    fingerprints = [
        ocl_data.open_shards(VIDEOS).fingerprint,
        ocl_data.derive(VIDEOS, "light", cases.brightness, **column),
        ocl_data.update(VIDEOS, [{"__key__": "2", "video.mp4": _mp4(7)}], merge=True),
        ocl_data.derive(VIDEOS, "light", cases.brightness, refresh=True),
    ]
    opened = (ocl_data.open_shards(VIDEOS, fingerprint=f, fields=["video"]) for f in fingerprints)
    found = {shards.fingerprint: contents(shards) for shards in opened}
    return {"versions": found, "latest": contents(ocl_data.open_shards(VIDEOS))}


def state_after(data, epochs, steps):
    loader = data.train_dataloader()
    passes(loader, epochs)
    list(itertools.islice(loader, steps))
    return loader.state_dict()


def resumed(name, state, **options):
    loader = module(name, **options).train_dataloader()
    loader.load_state_dict(state)
    return {"state": state, "options": options, "batches": passes(loader, 2)}


def record_case(name):
    resumes = [
        resumed(name, state_after(module(name, seed=SEED), epochs, steps))
        for epochs, steps in ((1, 2), (1, 0))
    ]
    if name in cases.ON_OTHER_RANKS:
        second = {"rank": 1, "world_size": 2}
        resumes.append(resumed(name, state_after(module(name, seed=SEED), 0, 1), **second))
        resumes.append(resumed(name, state_after(module(name, seed=SEED, **second), 0, 1)))
    data = module(name, seed=SEED)
    return {
        "fingerprint": data.fingerprint(),
        "train": passes(data.train_dataloader(), 2),
        "val": passes(data.val_dataloader(), 1),
        "resumes": resumes,
    }


def record_checkpoint(name):
    case, hook, call, limit = cases.CHECKPOINTS[name]
    path, calls, saver = f"checkpoints/{name}.ckpt", itertools.count(1), pl.Callback()
    setattr(saver, hook, lambda trainer, *_: next(calls) == call and trainer.save_checkpoint(path))
    first = {"max_steps": 3} if name.startswith("stopped") else limit
    cases.fit(module(case, seed=SEED), callbacks=[saver], **first)
    return cases.fit(module(case), path, **limit)


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    expected = {
        "fingerprints": write_data(),
        "videos": write_videos(),
        "cases": {name: record_case(name) for name in cases.CASES},
        "checkpoints": {name: record_checkpoint(name) for name in cases.CHECKPOINTS},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
