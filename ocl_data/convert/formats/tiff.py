"""Reads the TIFFs of which Pillow would drop bands or bits."""

import contextlib
import io
import math
from typing import Any

import numpy as np

from ocl_data.shards.codecs import image as images
from ocl_data.shards.limits import Limits
from ocl_data.types import Array

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY, _RGB, _ORIENTATION = 1, 2, 274
_OTHER_BAND = 0  # Among a page's extra samples, one that is not alpha.


def upright(pixels: Array, turn: int) -> Array:
    """H,W,... as viewers show it under an EXIF or TIFF orientation."""
    pixels = pixels.swapaxes(0, 1) if turn in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def _pillow_reads_all(series: Any) -> bool:
    page = series.keyframe
    if len(series.pages) > 1 or len(series.levels) > 1 or page.bitspersample > 8:
        return False
    has_bands = len(page.extrasamples) > 1 or _OTHER_BAND in page.extrasamples
    return page.sampleformat == 1 and not has_bands


def _decoded(series: Any, data: bytes) -> Array:
    """H,W,C. Without imagecodecs, tifffile lacks LZW, which Pillow and OpenCV have."""
    import tifffile

    page = series.keyframe
    if page.compression in tifffile.TIFF.DECOMPRESSORS:
        with contextlib.suppress(ImportError, NotImplementedError, KeyError):
            pixels = series.asarray(maxworkers=1)
            pixels = np.moveaxis(pixels, [series.axes.index(axis) for axis in "YX"], [0, 1])
            turn = page.tags.valueof(_ORIENTATION, 1)
            return upright(pixels.reshape(*pixels.shape[:2], -1), turn)
    if series.axes == "YX" and page.bitspersample <= 32 and page.photometric == _GREY:
        with images.open_image(data) as image:
            return np.array(image).astype(series.dtype)[..., None]
    if series.axes == "YXS" and page.photometric == _RGB and page.samplesperpixel == 3:
        return images.decode_png(data)
    raise ValueError(
        f"its bands are compressed as {getattr(page.compression, 'name', page.compression)}, "
        "which needs `pip install imagecodecs`"
    )


def read_bands(data: bytes) -> Array | None:
    """Upright H,W,C in the file's own type. None for other files, which Pillow reads whole.

    A file that cannot be read raises a ValueError.
    """
    if not data.startswith(_STARTS):
        return None
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            series, *others = file.series
            axes = series.axes
            if sorted(axes.replace("S", "").replace("C", "")) != ["X", "Y"] or any(
                not other.keyframe.is_reduced for other in others
            ):
                raise ValueError(
                    "it holds several frames; save them singly, or as a video. If its pages are "
                    "bands, save them as the samples of one page"
                )
            if not others and _pillow_reads_all(series):
                return None
            limits = Limits()
            limits.check("image_pixels", series.keyframe.imagelength * series.keyframe.imagewidth)
            limits.check("member_bytes", math.prod(series.shape) * series.dtype.itemsize)
            if series.keyframe.photometric not in (_GREY, _RGB) and series.dtype.itemsize == 1:
                return None  # A palette or CMYK, whose values are not the colours.
            return np.ascontiguousarray(_decoded(series, data))
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # tifffile passes on whatever a damaged file causes.
        raise ValueError(f"it is not a whole TIFF file ({error})") from error
