"""Tables and figures."""

import csv
import io
import math
import pickle
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from ocl_data import evaluate
from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.evaluation.colours import painted_rows
from ocl_data.evaluation.panels import SamplePanels, panels_of
from ocl_data.evaluation.tables import Score, render
from tests.evaluation.scenes import QUICK, at_random, scene

NAMES = ["=1+1", "-2", " @a", "[a]_b_ *c* | <b>", r"\input{x} 5% #1 & $ ~^--", "007", "a\n\x1b[2J"]
GRID = [["key", "a_b", "n"], *([name, Score(-0.125, 0.01), 3] for name in NAMES)]
GRID += [["skipped", Score(math.nan, math.nan), 3], ["absent", None, 3]]


def test_csv_cells_are_no_formulas():
    rows = list(csv.reader(io.StringIO(render(GRID, "csv", None)), quoting=csv.QUOTE_NONNUMERIC))
    assert rows[0] == ["key", "a_b", "a_b_std", "n"] and rows[1] == ["'=1+1", -12.5, 1, 3]
    assert [row[0] for row in rows[2:8]] == ["'-2", "' @a", *NAMES[3:6], "a\n\\x1b[2J"]
    assert rows[8:] == [["skipped", "", "", 3], ["absent", "", "", 3]]


def test_names_stay_text_in_markdown():
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    tokens = [token for token in markdown.parse(render(GRID, "markdown", 1)) if token.children]
    assert {child.type for token in tokens for child in token.children} == {"text"}
    cells = [token.children[0].content for token in tokens]
    assert cells[3:21:3] == [name.strip() for name in NAMES[:6]] and cells[4] == "-12.5 ± 1.0"


def test_names_stay_text_in_latex():
    lines = render(GRID, "latex", None).splitlines()
    assert lines[1] == r"\begin{tabular}{lrr}" and r"a\_b" in lines[3]
    assert r"$-12.50 \pm 1.00$" in lines[5] and lines[8].startswith(r"{[}a{]}\_b\_ {*}c{*}")
    assert lines[9].startswith(r"\textbackslash{}input\{x\} 5\% \#1 \& \$ \textasciitilde{}")
    assert "\x1b" not in render(GRID, "text", None) + "".join(lines)


@pytest.mark.slow
def test_the_latex_compiles(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    page = r"\documentclass{article}\begin{document}" + render(GRID, "latex", 1) + r"\end{document}"
    (tmp_path / "a.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "a"], cwd=tmp_path, check=True, timeout=120)


def test_the_table_has_a_row_for_each_protocol_or_sample(results):
    header, coco, movi = (line.split() for line in results.table().splitlines())
    coco, movi = (dict(zip(header, row, strict=True)) for row in (coco, movi))
    assert coco["mbo"] == f"{100 * results.scores['spot_coco']['mbo']:.2f}"
    assert (coco["image_mbo"], coco["samples"], movi["dataset"]) == ("-", "11", "movi_c")
    rows = list(csv.DictReader(io.StringIO(results.table("csv", per_sample=True))))
    assert [row["key"] for row in rows] == [k for one in results.per_sample.values() for k in one]
    assert float(rows[1]["mbo"]) == pytest.approx(
        100 * results.per_sample["spot_coco"]["001"]["mbo"]
    )


def test_a_slot_has_the_colour_of_its_object():
    truth = np.array([[[0, 0, 7, 7, 3000, 3000]]]).repeat(6, 1)
    slots = np.array([[[2, 2, 3, 3, 0, 0]]], np.uint8).repeat(6, 1)
    slots[:, 0] = 1
    sample = SamplePanels("p", "k", None, None, truth, truth < 0, [slots], "mbo", [1.0])
    _, true, found = (row[0, 27::54, 27::108] for row in painted_rows(sample))
    assert (true[1:] == found[1:]).all() and len(np.unique(true[1], axis=0)) == 3
    assert not np.ptp(found[0], axis=-1).any()  # The slot without an object is grey.


def test_a_figure_shows_the_random_slots_that_were_scored(scenes, caplog):
    found = evaluate(at_random, "spot_coco", [*QUICK, "dataset.eval_batch_size=4"])
    shown = panels_of("spot_coco", found._runs["spot_coco"], "006", "mbo", 8)
    assert shown.values == [found.per_sample["spot_coco"]["006"]["mbo"]] and not caplog.records
    picture, ids = scene(6)
    wanted = np.array(Image.fromarray(picture).resize((16, 16), Image.BILINEAR))
    assert np.abs(shown.pictures[0].astype(int) - wanted).max() <= 1
    assert (
        shown.truth[0] == np.array(Image.fromarray(ids).resize((320, 320), Image.NEAREST))
    ).all()
    found._runs["spot_coco"][0].origin.predictor._model = lambda batch: at_random(batch)[:, :1]
    changed = panels_of("spot_coco", found._runs["spot_coco"], "006", "mbo", 8)
    assert changed.values == [pytest.approx(1 / 9, abs=0.01)] and "other masks" in caplog.text


def test_figures_of_images_and_videos(results, tmp_path):
    samples = [
        *results.worst("spot_coco", "mbo", 2),
        "004",
        *results.best("videosaur_movi", "mbo", 1),
    ]
    for name in ("a.pdf", "a.PNG"):
        results.figure(tmp_path / name, samples, columns=2)
    assert (tmp_path / "a.pdf").read_bytes().count(b"/Subtype /Image") == 3 * 3 + 3 * 2
    with Image.open(tmp_path / "a.PNG") as picture:
        assert picture.height > 4 * picture.width > 2000
    with pytest.raises(MissingFieldError, match="has the key 'x'"):
        results.figure(tmp_path / "b.pdf", ["x"])
    with pytest.raises(ConfigError, match="ends in one of"):
        results.figure(tmp_path / "b.doc", samples)
    with pytest.raises(ConfigError, match="have no model"):
        pickle.loads(pickle.dumps(results)).figure(tmp_path / "b.pdf", samples)
