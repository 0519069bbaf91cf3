"""A user's mistake gives a message that says where it is. A bug of ours still gives a traceback."""

import gzip
import re

import pytest

from ocl_data import from_config
from ocl_data.errors import ConfigError, DataError
from ocl_data.transforms import Pipe
from tests.support.data import cli, make_tar, write_numbered

HEAD = b"defaults: [base, _self_]\nval_shards: x\n"
UNLOADABLE = [
    (b"fields: [image\n", r"mine\.yaml is not valid YAML at line 4: .*from line 3"),
    (b"limits:\n\tjson_depth: 3\n", r"mine\.yaml is not valid YAML at line 4: .*not tabs"),
    (b"seed: 1\nseed: 2\n", r"mine\.yaml is not valid YAML at line 4: .*duplicate key seed"),
    (b"seed: ${oops\n", r"mine\.yaml, at seed, "),
    (b"null: 1\n", r"mine\.yaml cannot be loaded"),
    (b"# caf\xe9\n", r"mine\.yaml.* UTF-8"),
    (b"seed: ${nope}\n", r"\.seed: .*'nope' not found"),
    (b"a: {_target_: broken.f}\n", r"\.a: .*broken\.py, line 2: SyntaxError"),
    (b"a: {_target_: failing.f}\n", r"\.a: .*failing\.py, line 1: NameError"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "broken.py").write_text("\ndef f(:\n")
    (tmp_path / "failing.py").write_text("f = undefined\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((HEAD + text, message) for text, message in UNLOADABLE),
        (b"", "dataset=mine.*no dataset with a `_target_`"),
        (b"- a\n", "dataset=mine.*no dataset with a `_target_`"),
        (b"defaults: base\n", "dataset/mine.*must be a list"),
        (HEAD + b"1: 1\n", "no argument '1'"),
        (HEAD + b"allow_pickle: 'no'\n", r"dataset\.allow_pickle must be true or false"),
        (HEAD + b"fields: [1]\n", r"dataset\.fields must be a list of names"),
        (HEAD + b"val_transforms: 3\n", r"dataset\.val_transforms must be a dict of steps"),
    ],
)
def test_a_mistake_in_a_dataset_file(folder, text, message):
    (folder / "dataset/mine.yaml").write_bytes(text)
    with pytest.raises(ConfigError, match=message):
        from_config("dataset=mine", f"hydra.searchpath=[file://{folder}]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((b"\n\n" + text, message) for text, message in UNLOADABLE),
        (b"", "has no steps"),
        (b"3\n", r"mine\.yaml cannot be loaded"),
        (b"transforms: {}\nbatch_size: 1.5\n", "`batch_size` must be a whole number"),
    ],
)
def test_a_mistake_in_a_chain(folder, text, message):
    (folder / "mine.yaml").write_bytes(text)
    output = cli("derive", folder, "a", folder / "mine.yaml", ok=False).output
    assert "mine.yaml" in output and re.search(message, output), output


@pytest.mark.parametrize("start", ["", "\ufeff# @package _global_\n"])
def test_a_recipe_that_hydra_would_ignore_is_refused(folder, start):
    (folder / "recipe").mkdir()
    (folder / "recipe/mine.yaml").write_bytes(f"{start}dataset: {{batch_size: 3}}\n".encode())
    with pytest.raises(ConfigError, match="would have no effect"):
        from_config("dataset=shapes", "recipe=mine", f"hydra.searchpath=[file://{folder}]")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("info dataset=3", "`dataset=3` cannot be loaded"),
        ("info dataset=shapes dataset.batch_size.x=1", "no setting 'dataset.batch_size.x'"),
        ("derive HERE/split a broken:f", "broken.py, line 2: SyntaxError"),
        ("derive HERE/split a failing:f", "failing.py, line 1: NameError"),
        ("get HERE/split 0 --out HERE/broken.py", "broken.py: File exists. Name a folder"),
    ],
)
def test_a_mistake_in_a_command(folder, words, message):
    write_numbered(folder / "split", 1)
    assert message in cli(*words.replace("HERE", str(folder)).split(), ok=False).output


def test_a_bug_of_ours_is_not_hidden(monkeypatch):
    monkeypatch.setattr("ocl_data.cli.maintain.manifest.require", lambda *_: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        cli("log", "x")


def test_get_writes_only_below_its_folder(tmp_path):
    for key in ("../up", f"{tmp_path}/absolute"):
        tar = make_tar(tmp_path / f"in/{len(key)}.tar", {f"{key}.txt": b"x"})
        [sample] = Pipe.from_shards(tar)
        cli("get", tar, sample["__key__"], "--out", tmp_path / "out")
    assert len(list(tmp_path.rglob("*.txt"))) == len(list(tmp_path.glob("out/**/*.txt"))) == 2


def test_lines_that_cannot_be_read_name_their_file(tmp_path):
    whole = gzip.compress(b"one\ntwo\n")
    for data in (whole[:12], whole[:-8] + bytes(8), whole[:10] + b"\xff" * 20):
        (tmp_path / "a.gz").write_bytes(data)
        with pytest.raises(DataError, match=r"a\.gz is cut or damaged"):
            list(Pipe.from_lines(tmp_path / "a.gz"))
    with pytest.raises(ConfigError, match=r"a\.gz .*utf-9"):
        list(Pipe.from_lines(tmp_path / "a.gz", "utf-9"))
