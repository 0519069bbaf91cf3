"""Refuses values that their format would change, and bytes that readers could not decode."""

import io
import pickletools
import sys
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ocl_data.errors import DataError
from ocl_data.shards import arrays, codecs
from ocl_data.shards.limits import Limits
from ocl_data.types import Array

_NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)
_IMAGE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # Of a JPEG and of a PNG.
_JSON_SCALARS = {str, int, float, bool, type(None)}
_JSON_CONTAINERS = (dict, list, tuple)


def check_file(codec: codecs.Codec, data: bytes) -> None:
    """Raise if the bytes are not a whole file of that format.

    Decoding pixels and arrays would slow conversion, so a proper start and end are enough there.
    """
    if codec.kind == "npy":
        header = arrays.read_header(data, zipped=codec.zipped)
        size = int.from_bytes(data[-4:], "little") if codec.zipped else len(data)
        if size != header.total and not header.dtype.hasobject:
            codecs.decode(codec, data, _NO_LIMITS)
        return
    if codec.kind == "image" and not codec.zipped and data.endswith(_IMAGE_ENDS):
        return  # Its header is read when its layout is.
    if codec.zipped:
        data, codec = bytes(arrays.inflate(data, _NO_LIMITS)), codec._replace(zipped=False)
    if codec.kind == "npz":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as file:
                    arrays.read_header(file.read(arrays.MAX_HEADER))
    elif codec.kind in ("pickle", "torch"):  # Loading it could run code.
        is_zip = codec.kind == "torch" and zipfile.is_zipfile(io.BytesIO(data))
        if not (is_zip or (data.startswith(b"\x80") and data.endswith(b"."))):
            for _ in pickletools.genops(data):
                pass
    elif codec.kind != "bytes":
        codecs.decode(codec, data, _NO_LIMITS)


def check_pixels(image: Any, extension: str) -> None:
    """Raise if reading the image back as RGB would lose anything but an opaque alpha channel."""
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):
            if (
                image.has_transparency_data
                and np.asarray(image.convert("RGBA"))[..., 3].min() < 255
            ):
                raise DataError(
                    "images are read as RGB, so it would lose its transparency; give "
                    "`image.convert('RGB')`, or `np.array(image.convert('RGBA'))` under a name "
                    "without an extension"
                )
            return
        image = np.asarray(image)
        if image.dtype.kind in "iu" and np.array_equal(image, image.astype(np.uint16)):
            image = image.astype(np.uint16)
    if not isinstance(image, np.ndarray):
        raise DataError(f"a {type(image).__name__} is no image; give an array or a file's bytes")
    image = as_array(image)
    channels = {2: 1, 3: image.shape[-1] if image.ndim else 0}.get(image.ndim)
    is_opaque = channels in (2, 4) and image.dtype == np.uint8 and (image[..., -1] == 255).all()
    if image.dtype == np.uint8 and (channels in (1, 3) or is_opaque):
        return
    is_deep = image.dtype == np.uint16 and extension == "png"
    if not (channels == 1 and (is_deep or image.dtype == bool)):
        raise DataError(
            f"{image.dtype} pixels of the shape {image.shape} would not read back from a "
            f".{extension}, which holds uint8 grey or RGB (a .png also uint16 grey). Drop the "
            "extension to store them as an array"
        )


def as_array(value: Any) -> Array:
    """The value as an array, unless that would lose a mask or change an entry."""
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise DataError("a masked array would lose its mask; store `.data` and `.mask` as two")
    array = np.asarray(value)
    if not (hasattr(value, "shape") or array.dtype.hasobject or _is_held_by(array, value)):
        raise DataError(
            f"a {type(value).__name__} would change as an array of {array.dtype}; give it a field "
            "of its own, without an extension"
        )
    return array


def _is_held_by(array: Array, value: Any) -> bool:
    if array.dtype.kind in "biu":  # NumPy picks these only where they hold every entry.
        return True
    if array.dtype.kind == "f" and not (np.abs(array) >= np.float64(2**53)).any():
        return True
    given, held = np.array(value, object), array.astype(object)
    return bool(((given == held) | ((given != given) & (held != held))).all())


def check_keys(keys: Iterable[Any]) -> None:
    for key in keys:
        if not isinstance(key, str):
            raise DataError(f"the key {key!r} would come back as a text; make it one yourself")


def check_json(value: Any) -> None:
    """Raise if a dict in this list or dict has keys other than texts. It must have no cycle."""
    items = value
    if isinstance(value, dict):
        check_keys(value)
        items = value.values()
    for item in items:
        if type(item) not in _JSON_SCALARS and isinstance(item, _JSON_CONTAINERS):
            check_json(item)
