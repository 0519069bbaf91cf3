"""`convert rlds`."""

import zlib

import numpy as np
import pytest

from tests.episodes.files import encoded, frames, numbers_of, rlds, tensor, tfds_node
from tests.support.data import assert_same

STEPS = {
    "action": tensor("float64", 2),
    "is_first": tensor("bool", kind="Scalar"),
    "image": tensor("uint8", 16, 16, 3, kind="Image"),
}


def episode(count=3, **changed):
    return {
        "steps/action": np.full((count, 2), 0.25),
        "steps/is_first": np.arange(count) == 0,
        "steps/image": [encoded(pixels) for pixels in frames(count)],
    } | {key.replace("__", "/"): value for key, value in changed.items()}


def test_every_encoding_of_tfds_gives_its_values(tmp_path, run):
    depth = np.random.default_rng(0).random((3, 4, 5, 1), np.float32)
    steps = STEPS | {
        "depth": tensor("float32", 4, 5, 1, kind="Image"),
        "packed": tensor("float32", 4, 5, 1, encoding="zlib"),
        "free": tensor("float32", -1, -1, 1, encoding="bytes"),
        "natural_language_instruction": tensor("string"),
        "joints": tfds_node("Sequence", feature=tensor("int32")),
    }
    given = episode(
        steps__depth=[encoded(one.view(np.uint8)) for one in depth],
        steps__packed=[zlib.compress(one.tobytes()) for one in depth],
        steps__free__value=[one.tobytes() for one in depth],
        steps__free__shape=np.array([4, 5, 1] * 3),
        steps__natural_language_instruction=[b"lift", b"lift", b""],
        steps__joints__ragged_flat_values=np.arange(-3, 3),
        steps__joints__ragged_row_lengths_0=np.array([2, 2, 2]),
    )
    sample = run("rlds", rlds(tmp_path / "raw", steps, [given]))["train"]["0"]
    for name in ("depth", "packed", "free"):
        assert_same(sample[f"steps_{name}"], depth)
    assert_same(sample["steps_action"], np.full((3, 2), 0.25))
    assert_same(sample["steps_joints"], np.arange(-3, 3, dtype=np.int32).reshape(3, 2))
    assert numbers_of(sample["steps_image"]) == [0, 1, 2] and sample["task"] == "lift"
    assert [name for name, kind in run.kinds.items() if kind == "image"] == ["steps_image"]


def test_invalid_episodes_are_dropped_and_counted(tmp_path, run):
    episodes = [episode(invalid=np.array([flag])) for flag in (1, 0, 1)]
    found = run("rlds", rlds(tmp_path / "raw", STEPS, episodes, invalid=tensor("bool")))
    assert list(found["train"]) == ["1"] and "2 episode(s) that are marked" in run.output


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        ({"steps__image": [encoded(frames(1)[0])] * 2}, "it has 2 steps, and the episode 3"),
        ({"steps__image": [encoded(frames(1, side=8)[0])] * 3}, "its pictures are 8x8"),
        ({"steps__image": [encoded(frames(1)[0])[:-30]] * 3}, "cannot be read"),
        ({"steps__action": np.zeros(5)}, "cut or damaged"),
    ],
)
def test_a_contradiction_names_its_episode(tmp_path, refusal, changed, problem):
    message = refusal("rlds", rlds(tmp_path / "raw", STEPS, [episode(), episode(**changed)]))
    assert "Episode '1'" in message and problem in message


def test_a_file_that_is_cut_or_has_more_records_than_listed(tmp_path, refusal):
    [path] = rlds(raw := tmp_path / "raw", STEPS, [episode(), episode()]).glob("*.tfrecord*")
    data = path.read_bytes()
    for damaged in (data[:-9], data[: len(data) // 2], data + data):
        path.write_bytes(damaged)
        assert "Episode '1'" in refusal("rlds", raw)
