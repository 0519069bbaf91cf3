import json

import numpy as np
import pytest

from ocl_data import write_shards
from ocl_data.inspect import split as reading
from ocl_data.inspect.cards import card
from ocl_data.inspect.preview import config_cards
from ocl_data.inspect.stored import stored_cards
from ocl_data.video.table import PacketTable
from tests.inspect.test_stats import assert_moments, stats
from tests.support.data import cli
from tests.support.videos import encode, moving, played, with_matrix


def video(length, labelled, extension="mp4", codec="libx264"):
    flags, ids = np.isin(np.arange(length), labelled), np.full((length, 48, 64), 255, np.uint8)
    ids[flags] = 0
    ids[flags, 8:24, 8:24], ids[flags, 30:40, 30:60] = 1, 2
    data = encode(moving(length, seed=length), extension, codec)
    return {f"video.{extension}": data, "segmentations": ids, "labelled": flags}


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    samples = [video(6, [0, 2], "mkv"), video(120, [60, 61]), video(5, [], "gif", "gif")]
    folder = tmp_path_factory.mktemp("videos")
    write_shards(
        samples,
        folder,
        frame_fields=["video", "segmentations"],
        kinds={"video": "image", "segmentations": "ids:void=255"},
    )
    return folder, [played(next(iter(sample.values()))) for sample in samples]


def grey_frames(shown):
    return (np.ptp(shown.panels["segmentations"], axis=-1) == 0).all(axis=(1, 2)).tolist()


def test_a_long_video_is_shown_from_its_first_labelled_frame(split, monkeypatch):
    decoded, decode = [], PacketTable.decode
    monkeypatch.setattr(PacketTable, "decode", lambda *a: decoded.append(len(a[1])) or decode(*a))
    (short, long, _), _ = stored_cards([str(split[0])], 8, None, {})
    assert decoded == [6, 48, 5] and "shown" not in short.notes
    assert long.notes["shown"] == "frames 60 to 107 of 120"
    assert np.array_equal(
        long.panels["video"], card({"video": split[1][1][60:108]}).panels["video"]
    )
    assert grey_frames(short) == [False, True, False, True, True, True]
    assert grey_frames(long) == [False] * 2 + [True] * 46
    [chosen], _ = stored_cards([str(split[0])], 1, ["video", "segmentations"], {})
    assert grey_frames(chosen) == grey_frames(short)


def test_a_recipes_clips_are_shown_with_their_masks(split):
    overrides = ["dataset=base", "recipe=basic_video", f"dataset.val_shards={split[0]}"]
    [shown] = config_cards([*overrides, "dataset.image_size=48", "dataset.num_workers=0"], None, 1)
    wanted = card({"video": split[1][0][:4, :, 8:56]})
    assert np.array_equal(shown.panels["video"], wanted.panels["video"])
    assert grey_frames(shown) == [False, True, False, True]


def test_a_file_without_a_table_is_shown_upright_or_its_damage_is_named():
    data = encode(moving(3))
    shown = card({"clip.mov": with_matrix(data, (0, 1, -1, 0)), "cut.mp4": data[:-99]})
    assert shown.panels["clip.mov"].shape == (3, 192, 144, 3)
    assert "it is cut" in shown.notes["cut.mp4"]


@pytest.mark.parametrize("in_pieces", [False, True])
def test_statistics_count_every_frame_and_no_unlabelled_one_as_empty(split, monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr(reading, "_VIDEO_BYTES", 1)
    found = stats(split[0])
    assert list(found["images"]) == ["video"] and found["fields"]["video"] == 3
    assert_moments(found["images"]["video"], split[1])
    assert found["objects"]["histogram"] == {"2": 2}
    assert "4 of 131 frames are labelled; 1 video(s) have no" in found["objects"]["counted"]
    assert "lack the field" not in found["objects"]["counted"]


def test_the_index_tells_the_sizes_of_video_files(split):
    frames = stats(split[0], "--index-only")["images"]["video"]["sizes"]["frames"]
    assert (frames["min"], frames["median"], frames["max"]) == (5, 6, 120)
    stored = json.loads(cli("info", split[0], "--json").stdout)["fields"]["video"]
    assert (stored["samples"], stored["dtype"], stored["shape"]) == (3, "uint8", [None, 48, 64, 3])
