"""No error shows a secret, and what is in a cache is its owner's alone."""

import os
import pickle
import traceback

import pytest

from ocl_data import errors, open_shards
from ocl_data.errors import OclDataError, redact
from ocl_data.storage import File
from tests.support.data import foreign_numbered, write_numbered

URLS = [
    "http://HOST/a?sig=DUMMY",
    "http://HOST/a?DUMMY",
    "http://HOST/a?filename*=UTF-8''a&sig=DUMMY",
    "http://HOST/a?name=two words&sig=DUMMY",
    "http://DUMMY@HOST/a",
    "http://user:my DUMMY@HOST/a",
    "http://user:a@DUMMY@HOST/a.tar",
    "http://127.0.0.1:DUMMY/DUMMY@HOST/a",
    "http://127.0.0.1:DUMMY?DUMMY@HOST/a",
]


@pytest.mark.parametrize("url", URLS)
def test_no_traceback_shows_a_secret(url, serve, tmp_path):
    url = url.replace("HOST", serve(tmp_path).url.removeprefix("http://"))
    with pytest.raises(OclDataError) as caught:
        open_shards(url)[0]
    shown = "".join(traceback.format_exception(caught.value)) + repr(File(url, 1, "0"))
    assert "DUMMY" not in shown and "127.0.0.1" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/shard-?.tar holds nothing",
        "hf://datasets/lab/shapes@main/train",
        "http://localhost:80/a@b: ask me@lab",
        "http://[::1]:80/a@b",
        "s3://bucket: ask me@lab",
    ],
)
def test_text_without_a_secret_stays(text):
    assert redact(text) == text


def test_a_sentence_and_json_survive():
    assert redact("Is 'http://h/a?s=1', or not.") == "Is 'http://h/a', or not."
    assert (
        redact('{"a": "http://u:p@h/a?s=1", "b": "x@y&z=1"}')
        == '{"a": "http://h/a", "b": "x@y&z=1"}'
    )


@pytest.mark.parametrize("name", errors.__all__)
def test_every_error_cleans_its_message(name):
    error = getattr(errors, name)("a\x1b[2J at https://u:p@h/a?sig=1 with Bearer hf_12345678")
    assert str(pickle.loads(pickle.dumps(error))) == r"a\x1b[2J at https://h/a with Bearer ..."


@pytest.mark.parametrize("shared", ["", "1"])
def test_a_cache_is_private_unless_it_is_shared_by_name(tmp_path, serve, monkeypatch, shared):
    monkeypatch.setenv("OCL_DATA_CACHE_SHARED", shared)
    write_numbered(tmp_path / "split", 4)
    foreign_numbered(tmp_path / "theirs/a.tar", range(4))
    cache, before = tmp_path / "cache", os.umask(0o022)
    try:
        for url in f"{serve(tmp_path).url}/split", tmp_path / "theirs/a.tar":
            list(open_shards(url, cache_dir=cache))
    finally:
        os.umask(before)
    made = [cache, *cache.rglob("*")]
    assert len(made) > 10
    assert [path for path in made if path.stat().st_mode & 0o077] == (made if shared else [])
