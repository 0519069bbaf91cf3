"""Pins a release: `python -m tests.release.record FOLDER`, with that release installed.

A pinned folder is never written again. A later release gets a folder of its own.
"""

import gzip
import itertools
import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl

import ocl_data
from tests.release import cases
from tests.release.cases import OTHER, PACKED, SPLIT, module, passes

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


def record_pickles():
    modules = {name: module(name, seed=SEED) for name in cases.CASES}
    for data in modules.values():
        data.load_state_dict(state_after(data, 1, 2))
    Path("modules.pickle").write_bytes(pickled := pickle.dumps(modules, 4))
    return {name: passes(m.train_dataloader(), 1) for name, m in pickle.loads(pickled).items()}


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    expected = {
        "fingerprints": write_data(),
        "cases": {name: record_case(name) for name in cases.CASES},
        "checkpoints": {name: record_checkpoint(name) for name in cases.CHECKPOINTS},
        "pickles": record_pickles(),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
