"""Runs the manual's examples. A page's blocks share one namespace and one folder."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ocl_data.convert import registry
from ocl_data.convert.conversion import Conversion
from ocl_data.convert.executors import Executor
from ocl_data.convert.raw import Raw
from tests.support import videos
from tests.support.data import ROOT, assert_same, cli, convert, make_tar, picture, write
from tests.support.ranks import free_port

BLOCK = re.compile(r"^```(python|bash|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(path.read_text())
    and path.name not in ("video.md", "evaluation.md", "walkthrough.md", "episodes.md")
]


def run_program(*words):
    """In a session of its own, so that its ranks end with it."""
    own = {"PYTHONPATH": str(ROOT), "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with Path("log").open("w") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | own, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *words], **options)
    try:
        assert process.wait(300) == 0, Path("log").read_text()[-4000:]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_page(path, **given):
    names = {"__name__": __name__, **given}
    for language, code in BLOCK.findall(path.read_text()):
        if language == "python" and not re.match(r"# \w+\.py\n", code):
            exec(compile(code, str(path), "exec"), names)
        elif language != "bash":  # Its first line names its file.
            file = Path(code.splitlines()[0].removeprefix("# "))
            file.parent.mkdir(exist_ok=True)
            file.write_text(code)
        else:
            for line in code.replace("$PWD", os.getcwd()).splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "python":
                    run_program(*words)
                elif [program, *words] != ["export", "DATASET_PREFIX=outputs"]:
                    assert program == "ocl-data"
                    if words[-2:-1] == [">"]:
                        Path(words[-1]).write_text(cli(*words[:-2]).stdout)
                    else:
                        cli(*words)
    return names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASET_PREFIX", "outputs")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples(folder, page):
    if page.name == "own-data.md":
        write_own_data(folder)
    else:
        convert("shapes", samples=256)
    run_page(page)


def test_the_episodes_page_trains_on_a_lerobot_folder(folder, shared):
    (folder / "blocks").symlink_to(shared / "episodes/lerobot-v3")
    names = run_page(ROOT / "docs/episodes.md", __name__="__main__")
    assert names["frames"].shape == (32, 2, 3, 96, 96) and names["loss"].isfinite()


@pytest.mark.slow
def test_the_video_page_trains_on_two_ranks_and_resumes(folder):
    for seed, name in enumerate(["walk", *"abcdefghi"]):
        write(folder / "clips", {f"{name}.mp4": videos.encode(videos.moving(12, seed=seed))})
    mask = picture(48, 64, "PNG", "1")
    write(folder / "masks/walk", {"00000.png": mask, "00010.png": mask})
    make_tar(folder / "old/0.tar", {"a.video.mp4": (folder / "clips/a.mp4").read_bytes()})
    run_page(ROOT / "docs/video.md")
    assert "Restored all states" in Path("log").read_text()
    resumed = torch.load("run/last.ckpt", weights_only=True)
    shutil.rmtree("run")
    run_program("train.py", "6")
    unbroken = torch.load("run/last.ckpt", weights_only=True)
    assert resumed["global_step"] == 6
    assert_same(resumed["state_dict"], unbroken["state_dict"])


@pytest.mark.slow
def test_the_evaluation_page_runs_and_shows_a_true_table(folder, shared, coco):
    (folder / "outputs").symlink_to(coco.parent)
    page, slots = ROOT / "docs/evaluation.md", shared / "peer-golden/spot_coco/slots.npz"
    run_page(page, model=lambda images: torch.rand(len(images), 7, 14, 14).softmax(1))
    [table] = re.findall(r"```text\n( +protocol .*?)```", page.read_text(), re.DOTALL)
    assert table in cli("score", slots, "dataset=coco", "--partial").output


def write_own_data(folder):
    for n, path in enumerate(itertools.product(("train", "val"), ("cat", "dog"), "ab")):
        write(folder / "pets", {f"{'/'.join(path)}{n}.jpg": picture(seed=n)})
    for n in range(2):
        mask = picture(format="PNG", mode="1")
        write(folder / "scenes", {f"image/{n}.jpg": picture(seed=n), f"mask/{n}.png": mask})
        make_tar(folder / f"old/{n:03d}.tar.gz", {f"{n}.jpg": picture()}, "w:gz")
    box = {"image_id": 1, "category_id": 1, "segmentation": [[1, 2, 4, 2, 4, 6]]}
    notes = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [box]}
    write(folder / "export", {"train.json": json.dumps(notes).encode(), "images/a.jpg": picture()})


def test_the_manual_shows_what_convert_folder_prints(folder):
    write_own_data(folder)
    [shown] = re.findall(r"```text\n(.*?)```", (ROOT / "docs/own-data.md").read_text(), re.DOTALL)
    assert convert("folder", raw="pets", out="outputs", dry_run=True).startswith(shown)


def test_the_example_source_converts(folder):
    (folder / "raw/birds/val").mkdir(parents=True)
    (folder / "raw/birds/val/tit.jpg").write_bytes(picture())
    birds = run_page(ROOT / "docs/contributing.md")["Birds"]()
    raw = Raw(folder / "raw", may_download=False)
    [(_, made)] = Conversion(birds, ["val"], raw, str(folder / "outputs")).run(Executor())
    assert made.samples == 1
    assert (
        "uint8[?, 12, 16, 3]"
        in cli("info", "dataset=birds", f"hydra.searchpath=[file://{folder}]").output
    )


def test_the_table_of_datasets_names_every_source():
    text = (ROOT / "docs/datasets.md").read_text() + (ROOT / "docs/own-data.md").read_text()
    for name in registry.all_sources():
        variant = re.sub(
            r"^(multi_dsprites|clevrtex)(?=_)|(?<=^movi_)[b-e]", lambda m: "" if m[1] else "a", name
        )
        assert f"`{variant}`" in text
