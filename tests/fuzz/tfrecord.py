"""TFRecord files with right CRCs around wrong content, against Google's protobuf parser."""

import gzip
import zlib
from functools import partial

import cv2
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ocl_data.convert.formats import tfds, tfrecord
from ocl_data.errors import DataError
from ocl_data.storage import Store
from tests.fuzz.mutate import EDGES, mutate_bytes
from tests.support.records import example, field, framed, varint

LEAVES = {
    "text": tfds.Leaf("Text", "string", (), ()),
    "floats": tfds.Leaf("Tensor", "float32", (), (-1,)),
    "wide": tfds.Leaf("Tensor", "int64", (), (-1,)),
    "narrow": tfds.Leaf("Tensor", "uint16", (), (-1,)),
    "rows": tfds.Leaf("Tensor", "int32", (), (-1, -1)),
    "video": tfds.Leaf("Video", "uint8", (), ()),
}
FRAME = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
PNG = cv2.imencode(".png", FRAME)[1].tobytes()


def example_class():
    """`tf.train.Example`, with its map written out as the list of entries that it is stored as."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages = {
        "Bytes": {"value": [kinds.TYPE_BYTES]},
        "Floats": {"value": [kinds.TYPE_FLOAT]},
        "Ints": {"value": [kinds.TYPE_INT64]},
        "Feature": {"strings": "Bytes", "floats": "Floats", "ints": "Ints"},
        "Entry": {"key": kinds.TYPE_STRING, "value": "Feature"},
        "Features": {"entries": ["Entry"]},
        "Example": {"features": "Features"},
    }
    for name, members in messages.items():
        message = file.message_type.add(name=name)
        for number, (member, kind) in enumerate(members.items(), 1):
            made = message.field.add(name=member, number=number, label=kinds.LABEL_OPTIONAL)
            if isinstance(kind, list):
                made.label, kind = kinds.LABEL_REPEATED, kind[0]
            if isinstance(kind, str):
                made.type, made.type_name = kinds.TYPE_MESSAGE, kind
            else:
                made.type = kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = example_class()


def decode(features):
    values = {key: tfds.decode(features, key, leaf) for key, leaf in LEAVES.items()}
    return values | {"pixels": features["pixels"].pixels()}


def assert_right(values, payload):
    stored = {entry.key: entry.value for entry in Example.FromString(payload).features.entries}
    assert [values["text"].encode()] == stored["text"].strings.value
    assert values["pixels"].tobytes() == b"".join(stored["pixels"].strings.value)
    assert np.array_equal(values["floats"], stored["floats"].floats.value, equal_nan=True)
    flat, lengths = values["rows"]
    integers = {"rows/ragged_flat_values": flat, "rows/ragged_row_lengths_0": lengths}
    for key, got in (integers | {key: values[key] for key in ("wide", "narrow")}).items():
        assert got.tolist() == stored[key].ints.value, key
    assert len(np.repeat(lengths, lengths)) == len(flat)
    assert np.array_equal(values["video"], [FRAME] * len(stored["video"].strings.value))


def with_size(png, height, width):
    header = png[12:16] + width.to_bytes(4, "big") + height.to_bytes(4, "big") + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4, "big") + png[33:]


def payload_of(rng, damage):
    """`damage` is applied at every level, so that the lengths around a change can be right."""

    def ints(*values):
        coded = [damage(varint(value)) for value in values]
        packed = field(1, b"".join(coded[:1])) + field(1, b"".join(coded[1:]))
        return field(3, damage(rng.choice([packed, b"".join(b"\x08" + one for one in coded)])))

    floats = np.float32([rng.random(), rng.random(), -1]).tobytes()
    png = PNG if damage(b"size") == b"size" else with_size(PNG, *rng.choices([0, 10**6], k=2))
    features = {
        "text": field(1, damage(field(1, "café".encode()))),
        "pixels": field(1, damage(b"".join(field(1, rng.randbytes(1)) for _ in range(5)))),
        "floats": field(2, damage(field(1, damage(floats[:8])) + b"\x0d" + floats[8:])),
        "wide": ints(*rng.choices(EDGES, k=3)),
        "narrow": ints(1, 300, 65_535),
        "rows/ragged_flat_values": ints(-4, 5, 6),
        "rows/ragged_row_lengths_0": ints(2, 1),
        "video": field(1, field(1, damage(png)) + field(1, PNG)),
    }
    return damage(example({key: damage(content) for key, content in features.items()}))


def run_case(path, rng):
    in_framing = rng.random() < 0.3

    def damage(data):
        return mutate_bytes(rng, data) if not in_framing and rng.random() < 0.04 else data

    payloads = [payload_of(rng, bytes), payload_of(rng, damage)]
    data, pack = framed(payloads), rng.choice([None, bytes, gzip.compress, zlib.compress])
    if in_framing and rng.random() < 0.4:
        length = (rng.choice(EDGES) % 2**64).to_bytes(8, "little")
        at = rng.choice([0, len(payloads[0]) + 16])
        data = data[:at] + length + tfrecord.masked_crc(length) + data[at + 12 :]
        data = (pack or bytes)(data)
    else:
        data = (partial(mutate_bytes, rng) if in_framing else bytes)((pack or bytes)(data))
    path.write_bytes(data)
    by_range = map(tfrecord.RecordFile(Store(), str(path), 2).read, range(2))
    try:
        for number, payload in enumerate(tfrecord.read_records(path) if pack else by_range):
            assert payload == payloads[number]
            assert_right(tfrecord.decoded(payload, decode, str(path), number), payloads[number])
    except DataError as error:
        assert f"{path}, record" in str(error), error
        return "refused"
    return "read"


def prepare(folder):
    return partial(run_case, folder / "a.tfrecord")
