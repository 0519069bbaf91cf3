"""Real s3fs against a mock that knows one session token."""

import gzip
import time

import pytest
from botocore.exceptions import ClientError, CredentialRetrievalError, NoCredentialsError
from google.auth.exceptions import RefreshError
from s3fs.errors import translate_boto_error

from ocl_data import open_shards, write_shards
from ocl_data.errors import StorageError
from ocl_data.storage import credentials, retry
from ocl_data.storage.store import Store


@pytest.fixture(autouse=True)
def no_history(monkeypatch):
    monkeypatch.setattr(credentials, "_accepted", set())
    monkeypatch.setattr(credentials, "_renewed", {})
    monkeypatch.setattr(credentials, "_RENEWAL_SECONDS", 0)


@pytest.fixture
def bucket(tmp_path, serve):
    write_shards(({"x": n} for n in range(4)), tmp_path / "bucket" / "split", samples_per_shard=1)
    server = serve(tmp_path)
    server.options = {"endpoint_url": server.url}
    return server


def test_reading_goes_on_with_a_new_token_when_the_old_one_expires(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "first-token")
    shards, expired = open_shards("s3://bucket/split", storage_options=bucket.options), []
    assert [shards[n]["x"] for n in range(3)] == [0, 1, 2]

    def check(request):
        if "first-token" in f"{request.path}{request.headers}":
            expired.append(request.path)
            return 400, {}, b"<Error><Code>ExpiredToken</Code><Message>No.</Message></Error>"
        return None

    bucket.intercept = check
    monkeypatch.setenv("AWS_SESSION_TOKEN", "second-token")
    assert [shards[n]["x"] for n in range(4)] == [0, 1, 2, 3]
    assert expired


def test_a_manifest_that_was_uploaded_gzipped_is_not_called_damaged(bucket):
    path = bucket.root / "bucket" / "split" / "ocl-manifest.json"
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(StorageError, match="Content-Encoding: gzip"):
        open_shards("s3://bucket/split", storage_options=bucket.options)


def test_a_pause_is_found_in_the_errors_of_s3fs():
    answer = {"HTTPStatusCode": 503, "HTTPHeaders": {"retry-after": "9999"}}

    given = ClientError({"Error": {"Code": "SlowDown"}, "ResponseMetadata": answer}, "GetObject")
    with pytest.raises(StorageError, match="pause of 9999 s"):
        retry.Attempts("s3://bucket/file").pause_after(translate_boto_error(given))


@pytest.mark.parametrize(
    ("error", "at_first", "after_success"),
    [
        (CredentialRetrievalError(provider="container-role", error_msg="timed out"), 6, 11),
        (RefreshError("temporarily_unavailable"), 6, 11),
        (PermissionError("The provided token has expired."), 6, 11),
        (NoCredentialsError(), 1, 11),
        (RefreshError("invalid_grant: Token has been expired or revoked."), 1, 1),
        (PermissionError("Access Denied"), 1, 1),
    ],
)
def test_how_often_a_credential_failure_is_tried(monkeypatch, error, at_first, after_success):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)

    def fail():
        tries.append(1)
        raise error

    for expected in (at_first, after_success):
        tries = []
        with pytest.raises(StorageError, match="access was refused"):
            retry.retrying("s3://bucket/file", fail)
        assert len(tries) == expected
        retry.retrying("s3://bucket/other", lambda: None)


def test_an_expired_token_does_not_make_a_file_count_as_absent(bucket, monkeypatch):
    monkeypatch.setenv("OCL_DATA_RETRIES", "0")
    bucket.intercept = lambda request: (400, {}, b"")
    with pytest.raises(StorageError, match="expired"):
        Store(bucket.options).read_optional("s3://bucket/file", hidden_is_absent=True)
