"""Ids are never read or written as colours."""

import io

import msgspec
import numpy as np
import pytest
from PIL import Image

from ocl_data import open_shards, write_shards
from ocl_data.errors import DataError
from ocl_data.shards import manifest
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.ids import IdImage
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.stream import StreamReader
from ocl_data.shards.write.encoding import encode_sample, refuse_mixed_palettes
from ocl_data.storage import RangeReader, Store
from ocl_data.types import Kind
from tests.support.data import assert_same, make_tar

IDS = np.random.default_rng(0).integers(0, 4, (6, 5, 1), np.uint8)
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]], np.uint8)


def palette(ids=IDS):
    image = Image.fromarray(ids[..., 0])
    image.putpalette(COLOURS.ravel().tolist())
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image.squeeze())
    image.save(file, kind, **options)
    return file.getvalue()


def declare(folder, **kinds):
    found = manifest.require(Store(), str(folder))
    base = msgspec.structs.replace(found.base, kinds=kinds)
    (folder / manifest.NAME).write_bytes(manifest.dump(msgspec.structs.replace(found, base=base)))


DEEP = IDS.astype(np.uint16) * 300


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        (saved(palette()), IDS),
        (saved(palette(), transparency=0), IDS),
        (saved(palette(), "TIFF"), IDS),
        (saved(palette(), "BMP"), IDS),
        (saved(IDS), IDS),
        (saved(IDS.repeat(3, 2)), IDS),
        (saved(IDS.repeat(3, 2), "WEBP", lossless=True), IDS),
        (saved(DEEP), DEEP),
        (saved(IDS > 1), (IDS > 1).astype(np.uint8)),
        (b"P5 5 6 3\n" + IDS.tobytes(), IDS),
        (b"P5 5 6 900\n" + DEEP.astype(">u2").tobytes(), DEEP.astype(np.int32)),
    ],
    ids=lambda value: "",
)
def test_every_lossless_file_gives_its_numbers(data, ids):
    assert_same(IdImage(*codec_of("seg.png")).decode(data, Limits()), ids)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(COLOURS[IDS[..., 0]]), "in colour"),
        (saved(IDS, "JPEG"), "with loss"),
        (saved(IDS, "WEBP"), "with loss"),
    ],
    ids=["colours", "jpeg", "webp"],
)
def test_a_file_without_ids_is_neither_read_nor_written(data, cause):
    with pytest.raises(DataError, match=cause):
        IdImage(*codec_of("seg.png")).decode(data, Limits())
    with pytest.raises(DataError, match=cause):
        encode_sample({"__key__": "a", "seg.png": data}, kinds={"seg": Kind("ids")})


def test_the_kind_decides_how_a_stored_file_is_read(tmp_path):
    file = saved(palette())
    write_shards([{"a.png": file, "b.png": file, "clip.png": [file, file]}], tmp_path)
    assert_same(open_shards(tmp_path)[0]["a"], COLOURS[IDS[..., 0]])
    declare(tmp_path, a="ids:void=255", clip="ids")
    shards = open_shards(tmp_path)
    assert_same(shards[0]["a"], IDS)
    assert_same(shards[0]["b"], COLOURS[IDS[..., 0]])
    assert_same(shards[0]["clip"], np.stack([IDS, IDS]))
    shapes = {"a.shape": (6, 5, 1), "b.shape": (6, 5, 3), "clip.shape": (2, 6, 5, 1)}
    for found in shards.metadata(*shapes)[0], open_shards(tmp_path, fields=list(shapes))[0]:
        assert {name: found[name] for name in shapes} == shapes


def test_a_reader_may_be_told_the_kinds_of_other_tars(tmp_path):
    make_tar(tar := tmp_path / "a.tar", {"0.seg.png": saved(palette())})
    kinds, catalog = {"seg": Kind("ids")}, open_shards(tar)._catalog
    reader = Reader(catalog, None, RangeReader(Store()), Limits(), kinds=kinds)
    assert_same(reader.fetch(np.array([0])).sample(0)["seg"], IDS)
    assert not catalog.naming.ids
    stream = StreamReader(None, Store(), Limits(), kinds)
    [found] = stream.selected(str(tar))
    assert_same(stream.decode(str(tar), *found)["seg"], IDS)


def test_a_palette_image_keeps_its_indices(tmp_path):
    write_shards([{"anything": palette()}], tmp_path)
    assert_same(open_shards(tmp_path)[0]["anything"], IDS)


def test_a_palette_that_may_be_a_picture_needs_a_kind():
    with pytest.raises(DataError, match="kinds="):
        encode_sample({"__key__": "a", "x.png": palette()})
    mixed = [{"x": palette()}, {"x": palette().convert("RGB")}]
    with pytest.raises(DataError, match="kinds="):
        list(refuse_mixed_palettes(mixed, {}))
    for sample in refuse_mixed_palettes(mixed, {"x"}):
        [blob] = encode_sample({"__key__": "a", **sample}, kinds={"x": Kind("image")}).blobs
        assert_same(codec_of(blob.name).decode_blob(blob, Limits()), COLOURS[IDS[..., 0]])


def test_bytes_in_a_dict_are_told_where_to_go(tmp_path):
    with pytest.raises(DataError, match=r"'image\.jpg': row"):
        write_shards([{"image": {"bytes": saved(IDS), "path": "a.png"}}], tmp_path)
