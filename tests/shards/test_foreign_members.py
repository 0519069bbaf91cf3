"""Other programs' tars with mixed picture formats, absent members and names that are not UTF-8."""

import io
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import ocl_data
from ocl_data import open_shards
from ocl_data import transforms as T
from ocl_data.cli import main
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, MissingFieldError
from tests.support.data import assert_same, make_tar, npy, picture

FORMATS = {"jpg": "JPEG", "png": "PNG", "JPG": "JPEG", "jpeg": "JPEG", "webp": "WEBP", "bmp": "BMP"}
MIXED = {
    f"{n}.{end}": picture(format=kind, seed=n) for n, (end, kind) in enumerate(FORMATS.items())
}
PAIRS = {"0.png": MIXED["1.png"], "1.jpg": MIXED["0.jpg"], "1.png": MIXED["1.png"]}
BOTH = pytest.mark.parametrize("mode", ["w", "w:gz"])


def pixels(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def saved(array, kind, **options):
    Image.fromarray(array).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(tar, fields=None):
    return list(T.Pipe.from_shards(tar, fields))


def batches(tar, **options):
    return list(WebdatasetDataModule(None, tar, num_workers=0, **options).val_dataloader())


def repack(tar, out, *words):
    command = ["convert", "webdataset", "--raw", tar, "--out", str(out), "--workers", "0", *words]
    return CliRunner().invoke(main, command, catch_exceptions=False)


@pytest.mark.parametrize("field", [None, "jpg", "png", "image"])
def test_bare_pictures_of_any_format_are_one_field(tmp_path, field):
    tar, name = make_tar(tmp_path / "in/a.tar", MIXED), field or "jpg"
    assert repack(tar, tmp_path / "out", *(["--fields", field] if field else [])).exit_code == 0
    wanted = [{"__key__": str(n), name: pixels(data)} for n, data in enumerate(MIXED.values())]
    for place in (tar, tmp_path / "out"):
        assert_same(read(place, field), wanted)
        shards = open_shards(place)
        assert shards.fields == ["jpg"]
        assert {s[f"{name}.shape"] for s in shards.metadata(f"{name}.shape")} == {(12, 16, 3)}


def test_a_stream_unites_formats_only_if_asked_for_image(tmp_path):
    tar = make_tar(tmp_path / "a.tar", MIXED, "w:gz")
    assert_same([s["image"] for s in read(tar, "image")], list(map(pixels, MIXED.values())))
    for options in ({}, {"fields": ["jpg"]}):
        with pytest.raises(ConfigError, match=r"has a \.png and no \.jpg.*'image'"):
            batches(tar, on_error="skip", **options)


def test_a_mask_never_stands_in_for_its_picture(tmp_path):
    tar = make_tar(tmp_path / "in/a.tar", PAIRS)
    assert [list(s)[1:] for s in read(tar)] == [["png"], ["jpg", "png"]]
    assert ["jpg" in s for s in read(tar, "jpg")] == [False, True]
    with pytest.raises(DataError, match=r"'0'.* lacks the field 'jpg'"):
        batches(tar, batch_size=2, use_autopadding=True)
    assert "not clear which" in repack(tar, tmp_path / "out", "--fields", "jpg").output
    for field in ("jpg", "image"):
        with pytest.raises(ConfigError):
            read(make_tar(tmp_path / "a.tgz", PAIRS, "w:gz"), field)


def test_derive_and_update_take_mixed_formats_for_one_field(tmp_path):
    repack(make_tar(tmp_path / "in/a.tar", MIXED), out := tmp_path / "out")
    ocl_data.derive(out, "sums", lambda s: {"sum": int(s["image"].sum())}, fields=["image"])
    assert [s["sum"] for s in read(out, "sum")] == [pixels(d).sum() for d in MIXED.values()]
    ocl_data.update(out, [{"__key__": "0", "png": MIXED["1.png"]}], merge=True)
    assert_same(open_shards(out, fields=["jpg"])[0]["jpg"], pixels(MIXED["1.png"]))
    with pytest.raises(DataError, match="stale"):
        open_shards(out)[0]


@BOTH
def test_a_full_name_gives_the_bytes_and_the_field_the_pixels(tmp_path, mode):
    data = MIXED["4.webp"]
    tar, key = make_tar(tmp_path / "a.tar", {"0.image.webp": data}, mode), {"__key__": "0"}
    decoded, plain = {"image": pixels(data)}, {"image.webp": data}
    assert_same(read(tar), [key | decoded])
    assert_same(read(tar, "image.webp"), [key | plain])
    assert_same(read(tar, ["image", "image.webp"]), [key | decoded | plain])


def test_written_bytes_read_back_as_bytes_unless_a_field_asks(tmp_path):
    sample = {"__key__": "0", "image.webp": MIXED["4.webp"], "x.gif": b"?", "gif": 3, "a.tif": 1.5}
    ocl_data.write_shards([sample], tmp_path)
    ocl_data.update(tmp_path, [sample | {"__key__": "1"}])
    assert read(tmp_path) == [sample, sample | {"__key__": "1"}]
    assert_same(read(tmp_path, "image")[0]["image"], pixels(MIXED["4.webp"]))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "TIFF", "PNG"])
def test_several_frames_are_not_read_as_the_first(tmp_path, kind):
    first = pixels(picture())
    data = saved(first, kind, save_all=True, append_images=[Image.fromarray(255 - first)])
    with pytest.raises(DataError, match="several frames"):
        read(make_tar(tmp_path / "a.tar", {f"0.image.{kind}": data}), "image")


@pytest.mark.parametrize(("dtype", "value"), [("f4", -0.25), ("i4", -70000), (">u2", 300)])
def test_a_deep_tiff_keeps_its_values(tmp_path, dtype, value):
    data = saved(np.full((4, 5), value, dtype), "TIFF")
    shards = open_shards(make_tar(tmp_path / "a.tar", {"0.depth.tif": data}))
    wanted = np.full((4, 5, 3), value, dtype.lstrip(">"))
    assert_same(shards[0]["depth"], wanted)
    assert shards._catalog.tables[0].manifest.base.fields["depth"]["dtype"] == wanted.dtype.name


@BOTH
@pytest.mark.parametrize(
    ("lacking", "options"),
    [
        (0, {}),
        (2, {}),
        (6, {"fields": ["a", "b"]}),  # Alone in its batch.
        (1, {"eval_transforms": [T.SimpleTransform({"b": abs}, False)], "fields": ["a"]}),
        (1, {"eval_transforms": [T.SampleSlices(1, ["b"])], "fields": ["a"]}),
    ],
)
def test_a_sample_that_lacks_a_field_is_named_or_skipped(tmp_path, mode, lacking, options):
    members = {}
    for n in range(7):
        members |= {f"{n}.a.npy": npy(np.full(9000, n)), f"{n}.b.npy": npy(np.full(2, n))}
    del members[f"{lacking}.b.npy"]
    tar = make_tar(tmp_path / "a.tar", members, mode)
    with pytest.raises(RuntimeError, match=rf"sample '{lacking}' of .*a\.tar.* field 'b'"):
        batches(tar, batch_size=3, **options)
    got = batches(tar, batch_size=3, on_error="skip", **options)
    for name in "ab":
        found = [int(row.max()) for batch in got for row in batch[name]]
        assert found == [n for n in range(7) if n != lacking]


def test_a_stream_names_its_fields_but_may_have_optional_ones(tmp_path):
    members = {"0.photo.jpg": picture(), "1.cls": b"1", "1.photo.jpg": picture()}
    tar = make_tar(tmp_path / "a.tar", members, "w:gz")
    for load in (read, batches):
        with pytest.raises(MissingFieldError, match=r"no field 'image'; it has \['cls', 'photo'\]"):
            load(tar, fields=["image"])
    assert [s.get("cls") for s in read(tar, "cls")] == [None, 1]


def test_names_that_are_not_utf8(tmp_path):
    members = {"café.légende.txt": b"x", "café.v.npy": npy(np.ones(2))}
    tar = make_tar(tmp_path / "in/a.tar", members, format=tarfile.GNU_FORMAT, encoding="latin-1")
    out = tmp_path / "out"
    assert repack(tar, out).exit_code == 0
    ocl_data.derive(out, "n", lambda sample: {"n": len(sample)})
    sample = open_shards(out).by_key("caf\udce9")
    assert (sample["l\udce9gende"], sample["n"]) == ("x", 3)
    [batch] = batches(out, eval_transforms=[T.SampleSlices(1, ["v"])])
    assert batch["__key__"][0].startswith("caf\udce9_")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_whose_samples_are_scattered_is_refused(tmp_path, mode):
    members = {"0.txt": b"a", "1.txt": b"b", "0.cls": b"0", "1.cls": b"1"}
    make_tar(tmp_path / "a.tar", members, mode)
    with pytest.raises(DataError, match=r"a\.tar: .* sample '0' do not lie side by side"):
        list(T.Pipe.from_shards(tmp_path / "a.tar"))
