import json

import numpy as np
import pytest

from ocl_data import write_shards
from ocl_data.inspect import vectors
from ocl_data.inspect.plots import plot
from ocl_data.inspect.preview import config_cards
from ocl_data.inspect.stats import statistics
from ocl_data.inspect.stored import stored_cards
from ocl_data.shards.codecs.npy import in_blocks
from tests.support.data import cli

KINDS = {"front": "image", "task": "text"}


def write(folder, lengths):
    rng, episodes = np.random.default_rng(0), []
    for steps in lengths:
        front = np.broadcast_to(
            np.arange(steps + 1).astype("u1")[:, None, None, None], (steps + 1, 4, 4, 3)
        )
        arrays = {
            "action": rng.normal([1e6, 0, 0.1], [1e-3, 1, 0], (steps, 3)),
            "pose": rng.integers(0, 256, (steps, 2, 2), np.uint8),
            "reward": rng.exponential(1, steps).astype(np.float32),
            "done": np.arange(steps) == steps - 1,
        }
        arrays["reward"][-1] = np.nan
        episodes.append(arrays | {"front": front, "task": "Stack <b>them</b>."})
    samples = (one | {name: in_blocks(name, one[name]) for name in arrays} for one in episodes)
    kinds = KINDS | dict.fromkeys(arrays, "array")
    write_shards(samples, folder, frame_fields=["front", *arrays], kinds=kinds)
    return episodes


def test_vectors_get_numpys_figures_for_any_workers(tmp_path, monkeypatch):
    episodes = write(tmp_path, [1, 50, 7, 200, 3])
    monkeypatch.setattr("ocl_data.inspect.split._PART_ROWS", 2)
    found = statistics(tmp_path, sample=1)["vectors"]
    assert sorted(found) == ["action", "pose", "reward"] and found["reward"]["not_finite"] == 5
    assert statistics(tmp_path, sample=1, workers=2)["vectors"] == found
    for name, figures in found.items():
        steps = np.concatenate([one[name] for one in episodes]).astype(float)
        steps = steps[np.isfinite(steps)] if name == "reward" else steps
        assert figures["steps"] == figures["quantile_steps"] == len(steps)
        quantiles = np.quantile(steps, [0, 0.01, 0.99, 1], axis=0).tolist()
        assert [figures[one] for one in ("min", "q01", "q99", "max")] == quantiles
        np.testing.assert_allclose(figures["mean"], steps.mean(0), 1e-12)
        np.testing.assert_allclose(figures["std"], steps.std(0), 1e-6, 1e-12)
    assert (found["action"]["mean"][2], found["action"]["std"][2]) == (0.1, 0)
    printed = cli("stats", tmp_path, "--workers", 0).output
    assert "Values of action (261 steps)" in printed and "5 more step(s) hold NaN" in printed
    assert not json.loads(cli("stats", tmp_path, "--index-only", "--json").stdout)["vectors"]


def test_a_long_splits_quantiles_come_from_a_bounded_share(tmp_path, monkeypatch):
    steps = np.concatenate([one["action"] for one in write(tmp_path, [2000] * 10)])[:, 1]
    monkeypatch.setattr(vectors, "_KEPT_STEPS", 4000)
    found = statistics(tmp_path, fields=["action"])["vectors"]["action"]
    assert found["quantile_steps"] == pytest.approx(4000, rel=0.1) and found["steps"] == 20_000
    ranks = [(steps < found[name][1]).mean() for name in ("q01", "q99")]
    assert ranks == pytest.approx([0.01, 0.99], abs=0.005)
    assert (found["min"][1], found["max"][1]) == (steps.min(), steps.max())


def test_an_episode_plays_whole_beside_its_plots_and_its_task(tmp_path):
    write(tmp_path / "data", [199])
    [card], _ = stored_cards([str(tmp_path / "data")], 1, None, {})
    assert list(card.panels) == ["front", "action"] and list(card.notes)[:2] == ["shown", "task"]
    assert card.panels["front"][:, 0, 0, 0].tolist() == list(range(0, 200, 5))
    cursors = (card.panels["action"] == 90).all(axis=-1).sum(axis=1).argmax(axis=1)
    np.testing.assert_allclose(np.diff(cursors), 328 * 5 / 198, atol=1)
    [card], _ = stored_cards([str(tmp_path / "data")], 1, ["front", "reward"], {})
    assert list(card.panels) == ["front", "reward"]
    cli("preview", tmp_path / "data", "--out", page := tmp_path / "a.html")
    assert "Stack &lt;b&gt;them" in page.read_text()
    given = "dataset=folder", f"dataset.path={tmp_path / 'data'}", "recipe=basic_episodes"
    offsets = "windows.offsets={front:[[0,1],[2,3]],action:{stop:8}}"
    [card] = config_cards([*given, offsets, "dataset.num_workers=0"], None, 1)
    assert list(card.panels) == ["front", "action"] and len(card.panels["front"]) == 4


def test_a_plot_rises_with_its_values_and_leaves_gaps_open():
    values = np.arange(11.0)[:, None]
    values[4:7] = np.nan
    [drawn] = plot(values, 192, ())
    line = drawn[..., 2].astype(int) - drawn[..., 0] > 50
    assert line[:, 60].argmax() > line[:, 360].argmax() > 0 and not line[:, 160:260].any()
