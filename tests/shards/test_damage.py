import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_data import open_shards, write_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError, NotFoundError, OclDataError
from tests.support.data import (
    assert_same,
    cli,
    foreign_numbered,
    keys,
    numbered,
    picture,
    write_numbered,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sound"), np.random.default_rng(0)
    samples = [
        {"image.jpg": picture(seed=n), "v": rng.integers(0, 9, (3, 900), np.uint8), "n": n}
        for n in range(4)
    ]
    write_shards(samples, folder, samples_per_shard=2, frame_fields=["v"])
    return folder, everything(folder)


def everything(folder):
    steps = [T.Filter(lambda n: n != 1, ["n"]), T.SampleSlices(2, ["v"])]
    sliced = WebdatasetDataModule(None, folder, eval_transforms=steps, num_workers=0)
    return [
        list(open_shards(folder)),
        open_shards(folder).by_key("0000002"),
        list(sliced.val_dataloader()),
    ]


@given(
    st.sampled_from(["*0.tar", "*1.tar", "*.npz", "*.json"]),
    st.floats(0, 1, exclude_max=True),
    st.integers(0, 8),
)
@settings(max_examples=400)
def test_a_flipped_or_cut_file_gives_the_right_data_or_names_itself(
    sound, tmp_path, pattern, place, bit
):
    shutil.copytree(sound[0], tmp_path, dirs_exist_ok=True)
    [path] = tmp_path.glob(pattern)
    data = bytearray(path.read_bytes())
    at = int(place * len(data))
    data[at:] = b"" if bit == 8 else bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
    path.write_bytes(data)
    try:
        found = everything(tmp_path)
    except OclDataError as error:
        assert path.name in str(error)
    else:
        assert_same(found, sound[1])
    if path.suffix == ".tar":
        assert path.name in cli("verify", tmp_path, ok=False).output


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_foreign_shard_cut_anywhere_is_an_error(tmp_path, mode):
    whole = Path(foreign_numbered(tmp_path / "whole.tar", range(2), mode)).read_bytes()
    for at in [*range(0, 4608, 128), 4097] if mode == "w" else range(0, len(whole), 7):
        (tmp_path / "cut.tar").write_bytes(whole[:at])
        with pytest.raises(DataError, match=r"cut\.tar is cut or damaged"):
            list(T.Pipe.from_shards(tmp_path / "cut.tar"))


@pytest.mark.parametrize("garbage", [bytes(512), b"x" * 512])
def test_a_ruined_header_does_not_pass_for_the_end(tmp_path, garbage):
    path = Path(foreign_numbered(tmp_path / "a.tar", range(3)))
    data = path.read_bytes()
    path.write_bytes(data[:2048] + garbage + data[2560:])
    with pytest.raises(DataError, match=r"a\.tar"):
        open_shards(path)


def test_a_missing_or_replaced_shard_is_named(tmp_path):
    write_numbered(tmp_path, 30)
    shutil.copy(tmp_path / "shard-000002.tar", tmp_path / "shard-000001.tar")
    (tmp_path / "shard-000000.tar").unlink()
    with pytest.raises(NotFoundError, match=r"shard-000000\.tar is missing"):
        open_shards(tmp_path)[0]
    with pytest.raises(DataError, match=r"shard-000001\.tar .*replaced"):
        open_shards(tmp_path)[10]
    report = cli("verify", tmp_path, ok=False).output
    assert "shard-000000.tar: is missing" in report and "2 of 3 shard(s)" in report
    assert all(f"shard-000001.tar: sample '{key}'" in report for key in range(10, 20))


def spoil(folder, numbers):
    for shard in Path(folder).glob("*.tar"):
        data = shard.read_bytes()
        for number in numbers:
            data = data.replace(next(numbered(1, number))["x"].tobytes(), b"x" * 12)
        shard.write_bytes(data)


@pytest.mark.parametrize("steps", [None, [T.Stream(iter)]], ids=["planned", "streamed"])
@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (4, 2)])
def test_skipping_logs_counts_and_keeps_ranks_in_step(tmp_path, caplog, steps, batch_size, workers):
    spoil(write_numbered(tmp_path, 40), [3, 17])
    options = {"num_workers": workers, "train_size": 40, "on_error": "skip", "world_size": 2}
    ranks = [
        WebdatasetDataModule(
            tmp_path, tmp_path, None, batch_size, None, steps, steps, **options, rank=r
        )
        for r in (0, 1)
    ]
    assert [len(list(made.train_dataloader())) for made in ranks] == [20 // batch_size] * 2
    loaders = [made.val_dataloader() for made in ranks]
    assert sorted(int(key) for loader in loaders for key in keys(loader)) == sorted(
        set(range(40)) - {3, 17}
    )
    assert sum(loader.skipped for loader in loaders) == 2 and "sample '17'" in caplog.text


def test_skipping_gives_up_above_its_share(tmp_path):
    spoil(write_numbered(tmp_path, 200, 100), range(1, 12))
    with pytest.raises(DataError, match=r"11 of 200 samples are bad.*0\.05"):
        list(
            WebdatasetDataModule(
                tmp_path, num_workers=0, batch_size=4, on_error="skip"
            ).train_dataloader()
        )
