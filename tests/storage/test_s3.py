import threading

import pytest

from ocl_data import from_config, open_shards
from ocl_data.errors import NotFoundError, StorageError
from ocl_data.storage.remote import Remote
from tests.support.data import assert_same, cli, convert, write_numbered
from tests.support.ranks import launch, noted

pytestmark = pytest.mark.slow


@pytest.fixture
def prefixes(minio, tmp_path):
    for out in ("s3://bucket/prefix", tmp_path):
        convert("shapes", out=out, samples=96, samples_per_shard=20, workers=2)
    return "s3://bucket/prefix", str(tmp_path)


def loader(prefix, monkeypatch, *overrides):
    monkeypatch.setenv("DATASET_PREFIX", prefix)
    return from_config("dataset=shapes", "dataset.batch_size=4", *overrides).train_dataloader()


@pytest.mark.parametrize("how", ["signed", "fsspec", "spawn", "cache"])
def test_changing_the_prefix_is_all_that_it_takes(prefixes, monkeypatch, tmp_path, how):
    extra = {
        "spawn": ["dataset.multiprocessing_context=spawn"],
        "cache": [f"dataset.cache_dir={tmp_path}/c"],
    }
    if how == "signed":
        monkeypatch.setattr("s3fs.S3FileSystem._cat_file", None)
    if how == "fsspec":  # A signature that the server refuses.
        sign = Remote._sign
        monkeypatch.setattr(Remote, "_sign", lambda *args: (url := sign(*args)) and url + "0")
    remote = list(loader(prefixes[0], monkeypatch, *extra.get(how, ())))
    assert_same(remote, list(loader(prefixes[1], monkeypatch)))
    assert "0 of 5" in cli("verify", f"{prefixes[0]}/shapes/train").output


def test_minio_restarts_in_mid_epoch(minio, prefixes, monkeypatch):
    batches = iter(loader(prefixes[0], monkeypatch))
    first = next(batches)
    minio.stop()
    restart = threading.Timer(1, minio.start)
    restart.start()
    assert_same([first, *batches], list(loader(prefixes[1], monkeypatch)))
    restart.join()


def test_refusals_name_their_cause_and_no_secret(minio, prefixes):
    options = {"key": "nobody", "secret": "hunter2hunter2", "endpoint_url": minio.url}
    with pytest.raises(StorageError, match="refused") as caught:
        open_shards(f"{prefixes[0]}/shapes/val", storage_options=options)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(NotFoundError, match="holds no shards"):
        open_shards("s3://bucket/nothing")


@pytest.mark.timeout(600)
def test_two_ranks_with_two_workers_from_minio_and_from_a_flaky_server(
    minio, tmp_path, serve, monkeypatch
):
    monkeypatch.setenv("OCL_DATA_TIMEOUT", "1")
    local = write_numbered(tmp_path / "data", 80)
    convert("webdataset", raw=local, out="s3://bucket/ranks", samples_per_shard=10)
    server = serve(tmp_path)
    server.misbehave(0.1)
    places = {"local": local, "minio": "s3://bucket/ranks", "flaky": f"{server.url}/data"}
    settings = {"batch_size": 4, "num_workers": 2}
    runs = [
        {"folder": tmp_path / n, "data": settings | {"train_shards": u, "val_shards": u}}
        for n, u in places.items()
    ]
    launch(2, runs)
    steps = noted(tmp_path / "local", "step")
    assert list(map(len, steps)) == [20, 20]
    assert noted(tmp_path / "minio", "step") == noted(tmp_path / "flaky", "step") == steps
