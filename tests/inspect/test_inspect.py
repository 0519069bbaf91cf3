import base64
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from ocl_data import open_shards, show, write_shards
from ocl_data.inspect.cards import card
from ocl_data.inspect.preview import config_cards
from tests.support.data import absent, cli


def test_a_preview_sees_through_mixes_and_buckets(shapes):
    normalised = "{_target_:ocl_data.preprocessing.NormalizeImage,mean:[0.1,0.5,0.9],std:0.2}"
    step = "_target_:ocl_data.transforms.SimpleTransform,batch_transform:false"
    step += ",transforms:{image:" + normalised + "}"
    part = "{shards:'" + str(shapes / "val") + "',transforms:{a:{" + step + "}}}"
    overrides = [
        "dataset=base",
        "dataset.val_shards={_target_:ocl_data.datasets.Mix,size:4,parts:{a:" + part + "}}",
        "+dataset.eval_transforms.z={_target_:ocl_data.transforms.Bucket,field:image,batch_size:4}",
    ]
    cards = config_cards(overrides, None, 3)
    assert len({shown.key for shown in cards}) == 3
    for shown in cards:
        stored = card(open_shards(shapes / "val").by_key(shown.key))
        np.testing.assert_array_equal(shown.panels["image"], stored.panels["image"])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("image", (28, 28)),
        ("image", (28, 28, 4)),
        ("mask", (28, 28, 3)),
        ("sar", (28, 28, 2)),
        ("bands", (28, 28, 13)),
    ],
)
def test_ordinary_images_are_drawn(name, shape):
    assert (
        card(show({name: np.full(shape, 7, np.uint8)}, {name: "image"})).panels[name] == 7
    ).all()


def test_info(shapes):
    stored = json.loads(cli("info", shapes / "train", "--json").stdout)
    assert (stored["samples"], stored["fingerprint"]) == (
        64,
        open_shards(shapes / "train").fingerprint,
    )
    assert (stored["fields"]["mask"]["dtype"], stored["fields"]["mask"]["shape"]) == (
        "uint8",
        [4, 64, 64, 1],
    )
    overrides = ["dataset=shapes", "recipe=basic", "dataset.image_size=32"]
    found = json.loads(cli("info", *overrides, "--json").stdout)
    assert found["val"]["kinds"] == {"image": "image", "mask": "planes:background"}
    assert found["train"]["planned"] and found["train"]["batches"] == 2
    assert found["val"]["batch"]["mask"] == {"dtype": "float32", "shape": [None, 4, 32, 32]}
    assert "ocl-data convert shapes" in found["test"]["error"]
    assert "float32[32, 3, 32, 32]" in cli("info", *overrides).output


def test_profile_names_each_stage(shapes):
    result = cli("profile", "dataset=shapes", "recipe=basic", "dataset.batch_size=4")
    stages = re.findall(r"^  (\S+) +\d+\.\d+ +\d+%", result.stdout, re.M)
    assert stages == ["read", "decode", "03_preprocessing", "collate", "transfer"]
    assert "samples per second" in result.stdout and "Bottleneck: " in result.stdout


def test_a_configs_preview_is_denormalised_and_overlaid(shapes, tmp_path):
    [shown] = config_cards(["dataset=shapes", "recipe=basic"], None, 1)
    sample = open_shards(shapes / "val")[0]
    assert (shown.panels["image"][0, ::3, ::3] == sample["image"]).all()
    assert (shown.panels["mask"] == card(sample).panels["mask"]).all()
    assert (shown.panels["mask"][0, ::3, ::3].any(-1) == (sample["mask"][0, ..., 0] == 0)).all()
    cli("preview", "dataset=shapes", "recipe=basic", "--out", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").width > 4 * 192


def test_boxes_flow_and_depth_are_drawn_where_they_are():
    flow, image = np.zeros((48, 96, 2), np.float32), np.zeros((48, 96, 3), np.uint8)
    flow[:, 48:, 1] = 3
    boxes = {
        "instance_bbox": np.float32([[24, 12, 48, 24]]),
        "objects": {"bbox": np.float32([[0.25, 0.25, 0.75, 0.75]])},
    }
    kinds = {"flow": "flow", "depth": "depth", "instance_bbox": "boxes", "objects.bbox": "boxes"}
    sample = {"image": image, "flow": flow, "depth": flow[..., 1:], **boxes}
    panels = card(show(sample, kinds)).panels
    rows, columns = np.nonzero(panels["instance_bbox"][0].any(-1))
    assert (rows.min(), columns.min(), rows.max(), columns.max()) == (47, 95, 145, 289)
    assert (panels["objects.bbox"] == panels["instance_bbox"]).all()
    assert panels["flow"][0, 0, 0].tolist() == [255] * 3 and panels["flow"][0, 0, -1].tolist() == [
        255,
        0,
        0,
    ]
    assert panels["depth"][0, 0, 0, 0] > panels["depth"][0, 0, -1, 0]


MARKUP = "<img src=x onerror=alert(1)><b>"


@pytest.fixture
def page(tmp_path):
    video = np.arange(5, dtype=np.uint8).repeat(16 * 16 * 3).reshape(5, 16, 16, 3) * 50
    write_shards([{"__key__": MARKUP, "video": video, "caption": [MARKUP]}], tmp_path / "s")
    cli("preview", tmp_path / "s", "--out", tmp_path / "a.html")
    return tmp_path / "a.html"


def test_the_page_is_self_contained_and_keeps_text_as_text(page):
    text = page.read_text()
    [source] = re.findall(r'src="([^"]*)"', text)
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).n_frames == 5
    assert MARKUP not in text and text.count("&lt;img src=x") == 2
    sample = open_shards(page.parent / "s")[0]
    assert sample._repr_html_() == show(dict(sample))._repr_html_() and sample._repr_html_() in text


@pytest.mark.slow
def test_the_page_in_chromium(page, tmp_path):
    browser = shutil.which("chromium") or absent("`chromium` is not on PATH")
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags = [
        "--headless",
        "--disable-component-update",
        *(f"--{flag}" for flag in quiet.split()),
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    assert dom.count("<img") == 1 and dom.count("&lt;img src=x") == 2 and "<b>" not in dom


def test_what_a_split_does_not_declare_is_an_array_until_the_user_says(tmp_path):
    sample = {"image": np.zeros((16, 16, 3), np.uint8), "mask": np.eye(16, dtype=np.uint8)}
    write_shards([sample], tmp_path / "s")
    words, page = ("preview", tmp_path / "s", "--out", tmp_path / "a.html"), tmp_path / "a.html"
    assert "--kind mask=KIND" in cli(*words).stdout and page.read_text().count("<img") == 1
    assert "--kind" not in cli(*words, "--kind", "mask=ids").stdout
    assert show(open_shards(tmp_path / "s")[0], {"mask": "ids"})._repr_html_() in page.read_text()
    assert page.read_text().count("<img") == 2
    assert "index --kind" in cli("info", tmp_path / "s").stdout
    write_shards([sample], tmp_path / "t", kinds={"mask": "ids:void=9"})
    assert re.search(r"image +array .*\n +mask +ids:void=9 ", cli("info", tmp_path / "t").stdout)
