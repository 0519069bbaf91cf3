import io
import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from ocl_data import open_shards, write_shards
from ocl_data.inspect import split
from ocl_data.inspect.moments import Moments
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.read.reader import Fetch
from tests.support.data import cli, make_tar, npy, picture, write_videos


def stats(*words):
    return json.loads(cli("stats", "--workers", 0, "--json", *words).stdout)


def written(folder, samples, **options):
    write_shards(samples, folder, **options)
    return folder


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, True)


def assert_moments(found, arrays, white=255):
    pixels = np.concatenate([a.reshape(-1, a.shape[-1]) for a in arrays]).T.astype(float, "C")
    [group] = found["channels"]
    assert group["pixels"] == pixels.shape[1]
    np.testing.assert_allclose(group["mean"], pixels.mean(axis=1) / white, 1e-12)
    np.testing.assert_allclose(group["std"], pixels.std(axis=1) / white, 1e-12)


def counts(found, field):
    return {c["name"] or c["id"]: c["count"] for c in found["classes"][field]["classes"]}


def ids(*values, dtype=np.uint8):
    """A mask 16,16,1 with a row for each value."""
    mask = np.zeros((16, 16, 1), dtype)
    mask[: len(values)] = np.reshape(values, (-1, 1, 1))
    return mask


def test_every_pixel_has_the_same_weight_for_any_number_of_workers(tmp_path, monkeypatch):
    images = [noise(12 + n, 40 - 2 * n, 3, seed=n) // (n + 1) for n in range(7)]
    samples = [{"image": image, "label": n % 3} for n, image in enumerate(images)]
    folder = written(
        tmp_path, [*samples, {"label": 0}], samples_per_shard=3, kinds={"label": "label"}
    )
    found = stats(folder)
    image = found["images"]["image"]
    assert_moments(image, images)
    assert (found["samples"], image["samples"], image["estimate"]) == (8, 7, False)
    assert image["sizes"]["height"] == {"min": 12, "median": 15, "mean": 15, "max": 18}
    assert counts(found, "label") == {0: 4, 1: 2, 2: 2}
    monkeypatch.setattr(split, "_PART_ROWS", 3)
    assert stats(folder, "--workers", 2) == found
    assert f"{image['channels'][0]['std'][2]:.6f}]" in cli("stats", folder, "--workers", 0).stdout
    assert_moments(stats(folder / "shard-000001.tar")["images"]["image"], images[3:6])


def test_sums_are_exact_past_what_float32_can_count():
    pixels, moments = np.full((2**24 + 3, 1), 255, np.uint8), Moments()
    moments.add(pixels)
    assert moments.results() == [
        {"mean": [1], "std": [0], "scale": "0 to 1", "pixels": len(pixels)}
    ]


def test_other_depths_and_layouts(tmp_path):
    deep, floats = noise(16, 20, 3, dtype=np.uint16), noise(3, 16, 20).astype("f4") + 1e4
    grey = noise(16, 20, 1)
    sample = {"deep": deep, "floats": floats, "thermal": grey, "bands": noise(16, 20, 13)}
    found = stats(written(tmp_path, [sample], kinds=dict.fromkeys(sample, "image")))["images"]
    assert_moments(found["bands"], [sample["bands"]])
    assert_moments(found["deep"], [deep], 65535)
    assert_moments(found["floats"], [floats.transpose(1, 2, 0)], 1)
    assert_moments(found["thermal"], [grey])
    assert found["floats"]["sizes"]["most_common"] == [{"height": 16, "width": 20, "samples": 1}]


def test_videos_are_read_in_pieces(tmp_path, monkeypatch):
    videos, lengths, decode = write_videos(tmp_path, count=2), [], Fetch.decode

    def noting(*arguments):
        sample = decode(*arguments)
        lengths.append(len(sample.get("video", ())))
        return sample

    monkeypatch.setattr(Fetch, "decode", noting)
    monkeypatch.setattr(split, "_PIECE_VALUES", 3 * 16 * 16 * 3)
    found = stats(tmp_path, "--kind", "segmentations=ids")
    assert_moments(found["images"]["video"], [one["video"] for one in videos])
    assert max(lengths) == 3 and found["images"]["video"]["sizes"]["frames"]["max"] == 8
    assert list(found["images"]) == ["video"] and found["objects"]["histogram"] == {"3": 2}


def test_a_video_file(tmp_path):
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", "mp4") as video:
        stream = video.add_stream("mpeg4", 10, width=32, height=16)
        for frame in [*map(av.VideoFrame.from_ndarray, noise(4, 16, 32, 3)), None]:
            video.mux(stream.encode(frame))
    with av.open(io.BytesIO(file.getvalue())) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    found = stats(written(tmp_path, [{"video.mp4": file.getvalue()}]))
    [video] = found["images"].values()
    assert_moments(video, frames)
    assert [video["sizes"][axis]["max"] for axis in ("frames", "height", "width")] == [4, 16, 32]


def test_an_estimate_is_seeded_and_says_that_it_is_one(tmp_path):
    samples = [{"image": np.full((12, 12, 3), 2**n, np.uint8), "label": n} for n in range(8)]
    folder = written(tmp_path, samples, kinds={"label": "label"})
    found = stats(folder, "--sample", 3)
    image = found["images"]["image"]
    assert round(image["channels"][0]["mean"][0] * 255 * 3).bit_count() == 3  # Three different.
    assert (image["estimate"], image["samples_read"], image["sizes"]["samples"]) == (True, 3, 8)
    assert len(counts(found, "label")) == 8 and not found["classes"]["label"]["estimate"]
    assert stats(folder, "--sample", 3) == found
    assert stats(folder, "--sample", 3, "--seed", 1)["images"] != found["images"]
    assert "estimated from 3" in cli("stats", folder, "--sample", 3, "--workers", 0).stdout
    assert stats(folder, "--sample", 8) == stats(folder)


def test_the_index_alone(tmp_path):
    sample = {"image": noise(12, 14, 3), "mask": ids(1), "instance_category": np.uint8([7, 7])}
    folder = written(
        tmp_path, [sample, {"image": sample["image"]}], kinds={"instance_category": "label"}
    )
    (folder / "shard-000000.tar").write_bytes(b"")
    found = stats(folder, "--index-only")
    assert found["images"]["image"]["channels"] == []
    assert found["images"]["image"]["sizes"]["width"]["max"] == 14
    assert found["objects"]["histogram"] == {"0": 1, "2": 1}
    assert counts(found, "instance_category") == {7: 2}


@pytest.mark.parametrize("options", [(), ("--sample", 2)])
def test_compressed_and_plain_tars_of_other_programs_agree(tmp_path, options):
    is_whole, options = not options, (*options, "--kind", "seg=ids")
    files = [picture(12 + n, 16, "PNG", seed=n) for n in range(4)]
    members = [("a.cls", b"5")]  # The first sample has no image.
    for n, data in enumerate(files):
        members += [(f"{n}.png", data), (f"{n}.cls", b"%d" % n), (f"{n}.seg.npy", npy(ids(n, 9)))]
    for name, mode in (("plain/{}.tar", "w"), ("packed/{}.tar.gz", "w:gz")):
        make_tar(tmp_path / name.format(0), members[:7], mode)
        make_tar(tmp_path / name.format(1), members[7:], mode)
    found = stats(tmp_path / "packed", *options)
    assert found == stats(tmp_path / "plain", *options)
    assert counts(found, "cls") == dict.fromkeys([0, 1, 2, 3, 5], 1)
    if is_whole:
        assert_moments(found["images"]["png"], [np.array(Image.open(io.BytesIO(f))) for f in files])
        assert found["objects"]["histogram"] == {"1": 1, "2": 3}
        assert "1 sample(s) lack the field and are left out" in found["objects"]["counted"]
    assert "--index-only" in cli("stats", tmp_path / "packed", "--index-only", ok=False).output


PLANES = np.stack([ids(1, 2) == n for n in range(4)]).astype(np.uint8)
BOXES = np.float32([[1, 1, 2, 2], [0, 0, 3, 3], [0, 0, 0, 0], [-1, -1, -1, -1]])


@pytest.mark.parametrize(
    ("value", "kind", "objects", "says"),
    [
        (ids(1, 4, 255), "ids:void=255", 2, "255 is void"),
        (ids(1, 4, 255), "ids", 3, "no void id"),
        (ids(255, 256, 512, dtype=np.uint16)[..., 0], "ids:void=512", 2, "512 is void"),
        (ids(-1, 70000, dtype=np.int32), "ids", 1, "above 0"),
        (PLANES, "planes:background", 2, "the first is the background"),
        (PLANES, "planes", 3, "none is the background"),
        (PLANES[1:], "planes:background", 1, "the first is the background"),
        (BOXES, "boxes", 2, "padding"),
    ],
)
def test_objects_are_counted_as_the_kind_says(tmp_path, value, kind, objects, says):
    sample = {"mask": noise(16, 16, 3), "segmentations": ids(*range(9)), "photo": value}
    found = stats(written(tmp_path, [sample], kinds={"mask": "image", "photo": kind}))
    assert (found["objects"]["field"], found["objects"]["total"]) == ("photo", objects)
    assert says in found["objects"]["counted"]
    assert (list(found["images"]), found["undeclared"]) == (["mask"], [])


@pytest.mark.parametrize(
    ("fields", "counted", "objects"),
    [
        ({"visibility": np.float32([1, 1, 0, 1])}, "visibility", 2),
        ({"objects": {"label": np.int64([3, 3, 0])}}, "objects.label", 3),
        ({"metadata": {"num_instances": 5}}, "metadata.num_instances", 5),
    ],
)
def test_a_datasets_own_list_of_objects_comes_before_masks(tmp_path, fields, counted, objects):
    found = stats(written(tmp_path, [{"a": ids(1), **fields}], kinds={"a": "ids"}))["objects"]
    assert (found["field"], found["total"]) == (counted, objects)


def test_neither_names_nor_values_decide_and_the_user_can(tmp_path):
    folder = written(tmp_path, [{"mask": ids(3, 3, 4), "rgb": noise(16, 16, 3), "k": PLANES}])
    found = stats(folder)
    assert (found["images"], found["masks"], found["undeclared"]) == ({}, [], ["k", "mask", "rgb"])
    assert f"ocl-data index {folder} --kind k=KIND" in cli("stats", folder).stdout
    found = stats(folder, "--kind", "rgb=image", "--kind", "mask=ids")
    assert (list(found["images"]), found["masks"]) == (["rgb"], ["mask"])
    assert counts(found, "mask") == {0: 13 * 16, 3: 32, 4: 16}
    found = stats(folder, "--images", "mask", "--masks", "k", "--fields", "mask,k")
    assert (list(found["images"]), found["objects"]["total"]) == (["mask"], 3)
    for words in (("--fields", "rgbb"), ("--kind", "rgbb=image")):
        assert "no field 'rgbb'" in cli("stats", folder, *words, ok=False).output


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz")])
def test_a_palette_says_that_a_file_holds_ids(tmp_path, name, mode):
    mask, file = Image.fromarray(ids(3, 3, 7)[..., 0]), io.BytesIO()
    mask.putpalette(noise(768).tolist())
    mask.save(file, "PNG")
    members = {"0.x.png": file.getvalue(), "0.mask.png": picture(16, 16, "PNG")}
    found = stats(make_tar(tmp_path / name, members, mode))
    assert (list(found["images"]), counts(found, "x")) == (["mask"], {0: 13 * 16, 3: 32, 7: 16})


def test_a_converted_split_without_kinds_has_those_of_its_converter(shapes, monkeypatch):
    declared = stats(shapes / "val", "--fields", "image,mask,shape")
    monkeypatch.setattr(Manifest, "kinds", {})
    assert stats(shapes / "val", "--fields", "image,mask,shape") == declared
    assert "the first is the background" in declared["objects"]["counted"]


def test_names_cannot_act_on_the_terminal_or_break_a_table(tmp_path):
    folder = written(tmp_path, [{"a": "x\x1b]0;y\x07\nz"}], kinds={"a": "label"})
    [row] = [line for line in cli("stats", folder).stdout.split("\n") if "]0;y" in line]
    assert row.isprintable() and "z" in row


def test_a_value_that_cannot_be_measured_is_named(tmp_path):
    image = np.zeros((12, 12, 3), np.float32)
    samples = [{"image": image, "label": 1}, {"image": image * np.nan, "label": {"a": 1}}]
    folder = written(tmp_path, samples)
    for field in ("image", "label"):
        said = cli("stats", folder, "--fields", field, "--workers", 0, ok=False).output
        assert f"Sample '0000001', field '{field}'" in said


def test_classes_have_their_names_and_leave_out_empty_slots(shapes):
    found, samples = stats(shapes / "train"), list(open_shards(shapes / "train"))
    wanted = Counter(n for s in samples for n in s["shape"][s["visibility"] > 0].tolist() if n)
    names = "none", "circle", "square", "triangle"
    assert counts(found, "shape") == {name: wanted[n] for n, name in enumerate(names)}
    in_planes = stats(shapes / "train", "--fields", "mask")["objects"]
    assert found["objects"]["total"] == in_planes["total"] == wanted.total()


def test_real_photographs_and_annotations(shared, coco):
    found = stats(coco / "val", "--fields", "image,instance_category")
    source = json.loads((shared / "coco/annotations/instances_val2017.json").read_bytes())
    files = [shared / "coco/val2017" / image["file_name"] for image in source["images"]]
    histogram = sum(np.reshape(Image.open(f).convert("RGB").histogram(), (3, 256)) for f in files)
    levels, weights = np.arange(256) / 255, histogram / histogram[0].sum()
    [group] = found["images"]["image"]["channels"]
    np.testing.assert_allclose(group["mean"], weights @ levels, 1e-12)
    np.testing.assert_allclose(
        np.square(group["std"]), weights @ levels**2 - (weights @ levels) ** 2
    )
    wanted = Counter(entry["category_id"] for entry in source["annotations"])
    listed = found["classes"]["instance_category"]["classes"]
    assert {one["id"]: one["count"] for one in listed if one["count"]} == wanted
    assert found["objects"]["mean"] == wanted.total() / len(files)
