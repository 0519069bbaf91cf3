"""Runs the manual's examples. A page's blocks share one namespace and one folder."""

import itertools
import json
import os
import re
import shlex
from pathlib import Path

import pytest

from ocl_data.convert import registry
from ocl_data.convert.conversion import Conversion
from ocl_data.convert.executors import Executor
from ocl_data.convert.raw import Raw
from tests.support.data import ROOT, cli, convert, make_tar, picture, write

BLOCK = re.compile(r"^```(python|bash|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(path.read_text())
]


def run_page(path):
    names = {"__name__": __name__}
    for language, code in BLOCK.findall(path.read_text()):
        if language == "python":
            exec(compile(code, str(path), "exec"), names)
        elif language == "yaml":  # Its first line names its file.
            file = Path(code.splitlines()[0].removeprefix("# "))
            file.parent.mkdir(exist_ok=True)
            file.write_text(code)
        else:
            for line in code.replace("$PWD", os.getcwd()).splitlines():
                program, *words = shlex.split(line, comments=True)
                if [program, *words] != ["export", "DATASET_PREFIX=outputs"]:
                    assert program == "ocl-data"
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


def write_own_data(folder):
    for n, path in enumerate(itertools.product(("train", "val"), ("cat", "dog"), "ab")):
        write(folder / "pets", {f"{'/'.join(path)}{n}.jpg": picture(seed=n)})
    for n in range(2):
        mask = picture(format="PNG", mode="1")
        write(folder / "scenes", {f"image/{n}.jpg": picture(seed=n), f"mask/{n}.png": mask})
        make_tar(folder / f"old/{n:03d}.tar.gz", {f"{n}.jpg": picture()}, "w:gz")
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}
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
