"""HDR and non-square pixels are stored as a player shows them, or refused."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from ocl_data import open_shards
from tests.convert.test_videos import CLIP, mask, run
from tests.support import videos


def pq(nits):
    power = (np.asarray(nits) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hdr(signals, transfer):
    frames = np.round(255 * np.array(signals)).astype(np.uint8).reshape(len(signals), 1, 1, -1)
    frames = np.broadcast_to(frames, (len(frames), 16, 16, 3))
    return videos.encode(frames, pix_fmt="yuv444p10le", color_primaries=9, color_trc=transfer)


@pytest.mark.parametrize(
    ("transfer", "signals"),  # Black, 18% grey, reference white and the peak, by ITU-R BT.2408.
    [(16, [0, 0.38, 0.58, 0.75]), (18, [0, 0.38, 0.75, 1])],
)
def test_hdr_is_tone_mapped_or_refused(tmp_path, transfer, signals):
    files = {"a.mp4": hdr(signals, transfer)}
    assert "is HDR" in run(tmp_path, files, ok=False, skip_damaged=True)
    run(tmp_path, files, reencode=16)
    levels = open_shards(tmp_path / "out")[0]["video"].mean((1, 2, 3))
    np.testing.assert_allclose(levels, [0, 255 * (26 / 203) ** (1 / 2.4), 241, 253], atol=5)
    run(tmp_path, files, out="kept", keep_pixels=True)
    kept = open_shards(tmp_path / "kept")[0]["video"]
    np.testing.assert_array_equal(kept, videos.played(files["a.mp4"]))


def test_hdr_colours_come_out_in_bt709(tmp_path):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    colours = np.array([[200, 120, 90], [110, 190, 120], [100, 130, 210]])
    signals = pq(203 * (colours / 255) ** 2.4 @ np.transpose(to_bt2020))
    run(tmp_path, {"a.mp4": hdr(signals, 16)}, reencode=16)
    np.testing.assert_allclose(open_shards(tmp_path / "out")[0]["video"][:, 8, 8], colours, atol=9)


@pytest.mark.parametrize("is_turned", [False, True])
def test_wide_pixels_are_stretched_with_their_masks_or_refused(tmp_path, is_turned):
    frames = np.zeros((2, 32, 32, 3), np.uint8)
    frames[:, 8:24, 12:20] = 255  # A square, as a player shows it.
    data = videos.encode(frames, sample_aspect_ratio=Fraction(2))
    files = {"a.mp4": videos.with_matrix(data, (0, 1, -1, 0)) if is_turned else data}
    assert "not square" in run(tmp_path, files, ok=False)
    run(tmp_path, files, {"a/0.png": mask(1, 32, 32)}, reencode=32)
    sample = open_shards(tmp_path / "out")[0]
    white = sample["video"][0, ..., 0] > 128
    assert white.shape == ((64, 32) if is_turned else (32, 64))
    assert white.any(0).sum() == white.any(1).sum() == 16
    assert sample["segmentations"].shape[1:3] == white.shape


def test_nearly_square_pixels_need_no_flag(tmp_path):
    data = videos.encode(videos.moving(2), sample_aspect_ratio=Fraction(1280, 1281))
    run(tmp_path, {"a.mp4": data})
    np.testing.assert_array_equal(open_shards(tmp_path / "out")[0]["video"], videos.played(data))


def test_a_size_past_the_limit_is_refused_and_is_no_damage(tmp_path):
    options = {"ok": False, "skip_damaged": True}
    said = run(tmp_path, {"a.mp4": CLIP}, limit="image_pixels=1000", **options)
    assert "a.mp4: 3,072 is past the limit image_pixels" in said
    gif = b"GIF89a" + struct.pack("<HH", 11700, 11700) + bytes(30) + b";"
    assert "136,890,000 is past" in run(tmp_path / "gif", {"a.gif": gif}, **options)
