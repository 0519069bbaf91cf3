"""Writes small datasets in the formats of episodes."""

import io
import json
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import records
from tests.support.data import write

FPS = 10


def frames(count, first=0, side=16):
    """Flat frames whose grey level gives their number."""
    levels = (np.arange(first, first + count) * 8 + 10).astype(np.uint8)
    return np.broadcast_to(levels[:, None, None, None], (count, side, side, 3)).copy()


def numbers_of(video):
    return np.round((video.mean((1, 2, 3)) - 10) / 8).astype(int).tolist()


def encoded(pixels, format="PNG", palette=False, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if palette:
        image.putpalette(bytes(range(256)) * 3)
    image.save(file, format, **options)
    return file.getvalue()


def mp4(video, params="keyint=2:bframes=0", rate=FPS):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        options = {"crf": "10", "x264-params": f"scenecut=0:b-adapt=0:{params}"}
        stream = container.add_stream("libx264", Fraction(rate), options=options)
        stream.height, stream.width = video.shape[1:3]
        for pixels in video:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def hdf5(path, datasets, attributes=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, **options if np.ndim(data) else {})
        for name, own in (attributes or {}).items():
            file[name].attrs.update(own)
    return path


def parquet(columns, features=None, **options):
    table, file = pa.table(columns), io.BytesIO()
    if features:
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    pq.write_table(table, file, **options)
    return file.getvalue()


def lines(entries):
    return "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()


def lerobot_rows(lengths):
    steps = np.concatenate([np.arange(length) for length in lengths])
    return {
        "action": [[float(n), 0.5] for n in range(len(steps))],
        "timestamp": (steps / FPS).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.repeat(np.arange(len(lengths)), lengths),
        "index": np.arange(len(steps)),
        "task_index": np.zeros(len(steps), int),
    }


def lerobot(root, lengths=(5, 7, 4), version="v3.0", video=None, rows=None, listed=None, **info):
    """Frame n of the whole dataset has the number n, and so has its action."""
    ends, count = np.cumsum(lengths), len(lengths)
    starts, rows = ends - lengths, lerobot_rows(lengths) | (rows or {})
    episodes = {"episode_index": range(count), "length": lengths, "tasks": [["push"]] * count}
    if version == "v3.0":
        paths = "data/{file_index:03d}.parquet", "videos/{video_key}/{file_index:03d}.mp4"
        episodes |= {"dataset_from_index": starts, "dataset_to_index": ends}
        episodes |= {"videos/a.cam/from_timestamp": starts / FPS}
        episodes |= {"videos/a.cam/to_timestamp": ends / FPS}
        for name in ("data/", "videos/a.cam/"):
            episodes |= {f"{name}chunk_index": [0] * count, f"{name}file_index": [0] * count}
        files = {
            "meta/episodes/chunk-000/file-000.parquet": parquet(episodes | (listed or {})),
            "meta/tasks.parquet": parquet({"task_index": [0, 1], "task": ["push", "pull"]}),
            "data/000.parquet": parquet(rows, row_group_size=6),
            "videos/a.cam/000.mp4": video or mp4(frames(ends[-1]), "keyint=1"),
        }
    else:
        paths = "data/{episode_index}.parquet", "videos/{video_key}/{episode_index}.mp4"
        episodes |= listed or {}
        files = {
            "meta/episodes.jsonl": lines(
                {k: v[n] for k, v in episodes.items()} for n in range(count)
            ),
            "meta/tasks.jsonl": lines([{"task_index": 0, "task": "push"}]),
        }
        for n, (start, end) in enumerate(zip(starts, ends, strict=True)):
            files[f"data/{n}.parquet"] = parquet({k: v[start:end] for k, v in rows.items()})
            files[f"videos/a.cam/{n}.mp4"] = mp4(frames(end - start, start))
    features = {
        "a.cam": {"dtype": "video", "shape": [3, 16, 16]},
        "action": {"dtype": "float64", "shape": [2]},
    }
    described = {"codebase_version": version, "fps": FPS, "total_episodes": count}
    described |= {"data_path": paths[0], "video_path": paths[1], "features": features}
    return write(root, files | {"meta/info.json": json.dumps(described | info).encode()})


def tfds_node(kind, **body):
    return {"pythonClassName": f"tfds.{kind}", "body": body}


def tensor(dtype, *shape, kind="Tensor", **more):
    return tfds_node(kind, dtype=dtype, shape={"dimensions": list(map(str, shape))}, **more)


def _feature(value):
    if isinstance(value, list):
        return records.field(1, b"".join(records.field(1, item) for item in value))
    if value.dtype.kind == "f":
        return records.feature(value)
    return records.field(3, records.field(1, b"".join(map(records.varint, value.ravel()))))


def rlds(root, steps, episodes, **metadata):
    """`steps` and `metadata` define features. An episode has arrays and lists of bytes by key."""
    sequence = tfds_node("Dataset", feature=tfds_node("FeaturesDict", features=steps))
    features = tfds_node("FeaturesDict", features={"steps": sequence, **metadata})
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": [str(len(episodes))]}]}
    examples = [records.example({k: _feature(v) for k, v in one.items()}) for one in episodes]
    files = {
        "features.json": json.dumps(features).encode(),
        "dataset_info.json": json.dumps(info).encode(),
        "toy-train.tfrecord-00000-of-00001": records.framed(examples),
    }
    return write(root, files)
