import os
from pathlib import Path

import fsspec
import pytest
from hypothesis import HealthCheck, settings

from tests.support.data import absent, convert
from tests.support.minio import Minio
from tests.support.server import Server

# No client may look for credentials, metadata or updates anywhere.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-access-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    MASTER_ADDR="127.0.0.1",
)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_environment(tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OCL_DATA_C", "PL_GLOBAL")) or name in ("DATASET_PREFIX", "EPOCH"):
            monkeypatch.delenv(name)
    cache = tmp_path_factory.getbasetemp() / "user-cache"
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(cache))


@pytest.fixture(scope="session")
def shared():
    """Real and format-true sample files, which are not part of the project."""
    default = Path(__file__).parents[2] / "shared/data"
    path = Path(os.environ.get("OCL_DATA_SAMPLES", default))
    if not (path / "coco").is_dir():
        absent(f"the sample data is not at {path}; set OCL_DATA_SAMPLES")
    return path


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Converted datasets that tests share and do not change."""
    return tmp_path_factory.mktemp("prefix")


@pytest.fixture(scope="session")
def coco(shared, prefix):
    convert("coco", raw=shared / "coco", out=prefix, partial=True, splits="train,val,val_nocrowd")
    return prefix / "coco2017"


@pytest.fixture
def serve():
    """Starts loopback servers of folders, and stops them after the test."""
    servers = []
    yield lambda root, **options: servers.append(Server(root, **options)) or servers[-1]
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """All S3 clients of this process and its children go to it."""
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        fsspec.filesystem("s3", endpoint_url=server.url).mkdir("bucket")
        yield server
    server.stop()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    convert("shapes", out=folder, samples=64, splits="train,val")
    return folder


@pytest.fixture
def shapes(converted, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(converted))
    return converted / "shapes"
