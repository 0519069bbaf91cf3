"""Writes TFRecord files."""

import numpy as np

from ocl_data.convert.formats.tfrecord import masked_crc


def varint(value):
    value, out = int(value) % 2**64, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def feature(array):
    if array.dtype == np.uint8:
        return field(1, b"".join(b"\n\1%c" % value for value in array.ravel()))
    return field(2, field(1, array.astype("<f4").tobytes()))


def example(features):
    entries = (field(1, name.encode()) + field(2, content) for name, content in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def framed(payloads):
    lengths = (len(payload).to_bytes(8, "little") for payload in payloads)
    return b"".join(
        n + masked_crc(n) + p + masked_crc(p) for n, p in zip(lengths, payloads, strict=True)
    )
