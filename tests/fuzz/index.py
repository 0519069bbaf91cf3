"""Changed indexes whose checksum is in the manifest.

A change to a key or a name gives another sound index, so a result is right if it is what a plain
reading of the changed arrays gives.
"""

import contextlib
import io
import itertools
import zipfile
from functools import partial

import numpy as np

from ocl_data import open_shards
from ocl_data.errors import MissingFieldError
from ocl_data.shards import index
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.stored import trace
from ocl_data.shards.read.summary import summarise
from tests.fuzz.mutate import EDGES, mutate_bytes
from tests.fuzz.split import ROWS, outcome, store_index, write_split
from tests.support.data import assert_same

LAYOUTS = [b"|O8", b"|O:", b"<i9", b",,,", b"-1,", b"999", b"\xff::"]


def mutate_array(rng, name, array):
    array, choice = array.copy(), rng.randrange(10)
    if choice == 0 or not len(array):
        other = array.view(np.uint8).astype(rng.choice(["<u2", ">i8", "<f8"]))
        return rng.choice([array[:-1], array[:0], np.tile(array, 2), array[None], other])
    if name == "layouts" and choice < 5:
        starts = [at for at, byte in enumerate(array) if byte in b"<|:"]
        at, text = rng.choice(starts), rng.choice(LAYOUTS)
        array[at : at + 3] = list(text)[: len(array) - at]
        return array
    column = array[rng.choice(array.dtype.names)] if array.dtype.names else array
    at = rng.randrange(len(array))
    value = rng.choice([rng.choice(EDGES), int(column[at]) + rng.choice([-2, -1, 1, 2])])
    column[at] = np.array(value % 2**64, np.uint64).astype(column.dtype)
    return array


def item(arrays, name, number):
    start, stop = arrays[f"{name}_starts"][number : number + 2]
    assert 0 <= start <= stop <= len(arrays[name]), f"{name} {number} should have been refused"
    return arrays[name][start:stop]


def text(arrays, name, number):
    return item(arrays, name, number).tobytes().decode("utf-8", "surrogateescape")


def expected(layers, row):
    sample = {"__key__": text(layers[0][0], "keys", row)}
    for arrays, tars in layers:
        tar, first = tars[row // 4], arrays["members_starts"][row]
        for at, member in enumerate(item(arrays, "members", row), first):
            codec, frames = (
                codec_of(text(arrays, "names", member["name"])),
                item(arrays, "frames", at),
            )
            singly = codec.file_per_frame and len(frames)
            places = frames.tolist() if singly else [member.tolist()[:3]]
            files = [tar[offset : offset + size] for offset, size, _ in places]
            assert list(map(index.checksum, files)) == [digest for _, _, digest in places]
            values = [codec.decode(file, Limits()) for file in files]
            sample[codec.field] = np.stack(values) if singly else values[0]
    return sample


def run_case(folder, content, sound, rng):
    number = rng.choice([0, 0, 0, 1])
    described = [content["base"], content["columns"]["column"]][number]
    layers, arrays = list(sound), dict(sound[number][0])
    name = rng.choice([*arrays, *["members", "frames", "layouts", "frames_starts"] * 2])
    if rng.random() < 0.75:
        arrays[name] = mutate_array(rng, name, arrays[name])
        layers[number] = arrays, sound[number][1]
        np.savez(file := io.BytesIO(), **arrays)
        data = file.getvalue()
    else:  # The headers of the zip file and of its arrays.
        name, data = None, (folder / described["index"]["path"]).read_bytes()
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entry = rng.choice(archive.infolist())
            header = data.index(b"\x93NUMPY", entry.header_offset)
            spans = [(entry.header_offset, 30), (header, 80), (len(data) - 22, 22)]
            at, size = rng.choice([*spans, (archive.start_dir, len(data) - archive.start_dir)])
        changed = mutate_bytes(rng, data[at : at + size]).ljust(size)[:size]
        data = data[:at] + changed + data[at + size :]
    store_index(folder, content, described, data)
    is_large = rng.random() < 0.5  # Then its rows are checked as they are read.
    index._RESIDENT_BYTES, index._BLOCK = (0, 2) if is_large else (1 << 20, 4)
    opened = []
    if outcome(folder, [lambda: opened.append(open_shards(folder))]) == "refused":
        return "refused"
    [shards] = opened
    reader = shards._reader
    assert len(shards) == ROWS

    def whole(row):
        assert_same(shards[row], expected(layers, row))

    def last_frame(row):
        got = reader.fetch(np.array([row]), [range(2, 3)], ["video"]).sample(0)
        if name not in ("names", "names_starts") and "video" in got:
            wanted = expected(sound, row)["video"][2:]
            assert got["video"].tobytes() == wanted.tobytes() or name == "members_starts"

    def by_key(row):
        key = f"{row:07d}"
        with contextlib.suppress(*[MissingFieldError] * str(name).startswith(("key", "lookup"))):
            assert shards.by_key(key)["__key__"] == key
            [traced] = trace(reader.catalog, key, reader.ranges)
            assert traced.key == key

    def described_fields():
        summarise(reader.catalog)
        if not is_large:
            shards.metadata(*(f"{f}.shape" for f in shards.fields if f in ("image", "video")))

    rows = itertools.product([whole, last_frame, by_key], rng.sample(range(ROWS), 3))
    return outcome(folder, [*itertools.starmap(partial, rows), described_fields])


def prepare(folder):
    content = write_split(folder)
    sound = [
        (
            dict(np.load(folder / layer["index"]["path"])),
            [(folder / shard["path"]).read_bytes() for shard in layer["shards"]],
        )
        for layer in (content["base"], content["columns"]["column"])
    ]
    return partial(run_case, folder, content, sound)
