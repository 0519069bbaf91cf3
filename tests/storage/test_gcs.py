import socket
import subprocess
import sys
import time

import fsspec.config
import pytest

import ocl_data
from ocl_data.errors import NotFoundError
from ocl_data.storage.store import Store
from tests.support.data import assert_same, cli, convert
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow
SERVER = """
import sys
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), True, default_bucket="bucket").run()
"""


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    """The same dataset in an emulator of Cloud Storage, and on the disk."""
    port, local = free_port(), tmp_path_factory.mktemp("gcs")
    server = subprocess.Popen([sys.executable, "-c", SERVER, str(port)], cwd=local)
    with server, pytest.MonkeyPatch.context() as patch:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            settings = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}
            patch.setitem(fsspec.config.conf, "gs", settings)
            for out in ("gs://bucket/prefix", local):
                convert("shapes", out=out, samples=96, samples_per_shard=20, workers=2)
            yield "gs://bucket/prefix", str(local)
        finally:
            server.kill()


@pytest.mark.parametrize("cached", [False, True])
def test_changing_the_prefix_is_all_that_it_takes(prefixes, monkeypatch, tmp_path, cached):
    def epoch(prefix):
        monkeypatch.setenv("DATASET_PREFIX", prefix)
        return list(
            ocl_data.from_config("dataset=shapes", "dataset.num_workers=2").train_dataloader()
        )

    if cached:
        monkeypatch.setenv("OCL_DATA_CACHE", str(tmp_path))
    assert_same(*map(epoch, prefixes))
    assert "0 of 5" in cli("verify", f"{prefixes[0]}/shapes/train").output


def test_update_and_compact(prefixes):
    url = "gs://bucket/numbers"
    ocl_data.write_shards(({"__key__": str(n), "x": n} for n in range(5)), url, samples_per_shard=2)
    ocl_data.update(url, [{"__key__": "3", "x": 30}])
    cli("compact", url)
    assert [sample["x"] for sample in ocl_data.open_shards(url)] == [0, 1, 2, 30, 4]
    with pytest.raises(NotFoundError, match="holds no shards"):
        ocl_data.open_shards("gs://bucket/nothing")


def test_the_client_has_no_grpc_for_a_fork_to_break(prefixes):
    assert not hasattr(type(Store().client(prefixes[0])), "grpc_client")
