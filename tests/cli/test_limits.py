import pickle

import numpy as np
import pytest
from PIL import Image

from ocl_data import open_shards, write_shards
from ocl_data.cli import main
from ocl_data.convert.executors import Executor
from ocl_data.errors import ConfigError
from ocl_data.shards.limits import LimitError, Limits, flags_applied
from tests.support.data import cli, make_tar

DEEP = b"[" * 120 + b"]" * 120


def length(sample):
    return {"length": len(sample["deep"])}


@pytest.mark.parametrize(
    "words",
    [
        "verify IN/a.tar",
        "preview IN --out OUT.html",
        "info dataset=base dataset.val_shards=IN dataset.limits={json_depth:5}",
        "derive IN length tests.cli.test_limits:length --workers 2",
    ],
)
def test_the_error_names_the_flag_and_the_flag_raises_the_limit(tmp_path, words):
    make_tar(tmp_path / "in/a.tar", {"0.deep.json": DEEP})
    if words.startswith("derive"):
        cli("index", tmp_path / "in")
    words = words.replace("IN", str(tmp_path / "in")).replace("OUT", str(tmp_path / "out")).split()
    assert "raise it with `--limit json_depth=...`" in cli(*words, ok=False).output
    cli(*words, "--limit", "json_depth=120")
    with pytest.raises(LimitError, match=r"json_depth=100\..*`limits="):  # The flag is gone.
        open_shards(tmp_path / "in")[0]


@pytest.mark.parametrize(
    "words",
    ["index IN", "info IN", "get IN 0", "convert webdataset --raw IN --out OUT --workers 2"],
)
def test_commands_that_walk_tars_take_the_flag(tmp_path, words):
    make_tar(tmp_path / "in/a.tar", {"0.x.bin": bytes(200_000)})
    words = words.replace("IN", str(tmp_path / "in")).replace("OUT", str(tmp_path / "out")).split()
    assert "`--limit member_bytes=" in cli(*words, "--limit", "member_bytes=50k", ok=False).output
    cli(*words, "--limit", "member_bytes=1M", "--limit", "json_depth=1")


def test_a_new_command_gets_the_flag(monkeypatch):
    monkeypatch.setattr(main, "commands", dict(main.commands))
    main.command("new")(lambda: print(Limits().image_pixels))
    assert cli("new", "--limit", "image_pixels=500M").output == "500000000\n"


@pytest.mark.parametrize("given", ["pixels=1", "json_depth", "json_depth=-1", "json_depth=inf"])
def test_a_wrong_limit_is_refused(given):
    assert "--limit" in cli("info", "x", "--limit", given, ok=False).output


def test_a_wrong_limits_argument_is_refused(tmp_path):
    write_shards([{"x": np.zeros(1)}], tmp_path)
    with pytest.raises(ConfigError, match="whole numbers"):
        open_shards(tmp_path, limits={"json_depth": "deep"})


def test_pickled_limits_still_name_the_flag():
    with flags_applied({"json_depth": 3}):
        pickled = pickle.dumps(Limits())
    with pytest.raises(LimitError, match=r"json_depth=3\..*--limit"):
        pickle.loads(pickled).check("json_depth", 4)


@pytest.mark.slow
def test_the_flag_reaches_dask_workers_for_one_command_only():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        executor = Executor(scheduler=cluster.scheduler_address)
        with flags_applied({"json_depth": 7}):
            [during] = executor.run([Limits])
        [after] = executor.run([Limits])
    assert (during.json_depth, during.from_command) == (7, True)
    assert (after.json_depth, after.from_command) == (100, False)


def test_a_raised_limit_is_not_undercut_by_pillows_own(tmp_path, monkeypatch):
    write_shards([{"image.ppm": np.zeros((30, 30, 3), np.uint8)}], tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(LimitError, match="900 is past the limit image_pixels=899"):
        open_shards(tmp_path, limits={"image_pixels": 899})[0]
    assert open_shards(tmp_path, limits={"image_pixels": 900})[0]["image"].shape == (30, 30, 3)
