"""A small split with every kind of member, and ways to store a changed one with right checksums."""

import json

import numpy as np
import xxhash

from ocl_data import derive, write_shards
from ocl_data.errors import OclDataError
from ocl_data.shards import manifest
from tests.support.data import picture

ROWS = 6


def write_split(folder):
    """The content of its manifest."""
    rng = np.random.default_rng(0)
    samples = (
        {
            "image.jpg": picture(8, 8, seed=n),
            "clip.png": [picture(4, 4, "PNG", seed=n + frame) for frame in range(2)],
            "video": rng.integers(0, 999, (3, 2 + n % 2)),
            "label": n,
        }
        for n in range(ROWS)
    )
    write_shards(samples, folder, samples_per_shard=4, frame_fields=["video"])
    derive(folder, "column", lambda sample: {"next": sample["label"] + 1}, fields=["label"])
    return json.loads((folder / manifest.NAME).read_bytes())


def sealed(content):
    if isinstance(content, dict):
        content = {key: value for key, value in content.items() if key != "checksum"}
        text = json.dumps(content, separators=(",", ":"))
        content["checksum"] = xxhash.xxh3_128_hexdigest(text.encode())
    return json.dumps(content).encode()


def store_index(folder, content, layer, data):
    """Make `data` the index of a layer, which is a part of the manifest's `content`."""
    path = folder / "changed.npz"
    path.unlink(missing_ok=True)  # An earlier one may still be mapped.
    path.write_bytes(data)
    before = layer["index"]
    checksum = xxhash.xxh3_128_hexdigest(data)
    layer["index"] = {"path": path.name, "size": len(data), "checksum": checksum}
    (folder / manifest.NAME).write_bytes(sealed(content))
    layer["index"] = before


def outcome(folder, readers):
    """Run each reader. An error must be ours, and name the split or a file in it."""
    result = "read"
    for read in readers:
        try:
            read()
        except OclDataError as error:
            assert str(folder) in str(error), error
            result = "refused"
    return result
