"""A user's step is planned through the same protocol as ours."""

import itertools
import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, TransformError
from ocl_data.storage.ranges import RangeReader
from tests.support.data import ROOT, assert_same, jitter, keys, write_numbered

LENGTHS = [9, 12, 7, 12, 1, 10, 12, 9, 8, 11, 12]
FRAME = (16, 16, 3)


def from_the_manual(name):
    code = re.search(rf"(?s)class {name}.*?(?=\n\n\n)", (ROOT / "docs/transforms.md").read_text())
    assert len(code[0].splitlines()) <= 20
    exec(code[0], globals())
    return globals()[name]


EveryKthFrame = from_the_manual("EveryKthFrame")


def video(number):
    """Each frame is filled with a value that tells the video and the frame."""
    values = 16 * number + np.arange(LENGTHS[number], dtype=np.uint8)
    return values.reshape(-1, 1, 1, 1) * np.ones(FRAME, np.uint8)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    samples = ({"__key__": n, "video.npy": video(n), "n": n} for n in range(len(LENGTHS)))
    write_shards(samples, folder, frame_fields=["video"], samples_per_shard=4)
    return folder


def module(shards, *steps, **options):
    options = {"batch_size": 2, "num_workers": 0, "use_autopadding": True} | options
    return WebdatasetDataModule(
        shards, shards, train_transforms=steps, eval_transforms=steps, **options
    )


@given(k=st.integers(1, 13), batch_size=st.integers(1, 5), seed=st.integers(0, 9), data=st.data())
def test_the_manuals_step_has_an_exact_length_and_resume(videos, k, batch_size, seed, data):
    def loader():
        step = EveryKthFrame(k, ["video"])
        return module(videos, step, batch_size=batch_size, seed=seed).train_dataloader()

    whole, first, second = list(loader()), loader(), loader()
    assert first.planned and len(first) == len(whole) == len(LENGTHS) // batch_size
    for batch in whole:
        for key, clip in zip(batch["__key__"], batch["video"].numpy(), strict=True):
            wanted = video(int(key))[::k]
            assert np.array_equal(clip[: len(wanted)], wanted) and not clip[len(wanted) :].any()
    head = list(itertools.islice(first, data.draw(st.integers(0, len(whole) - 1))))
    second.load_state_dict(first.state_dict())
    assert_same(head + list(second), whole)


def test_only_the_chosen_frames_are_read(videos, monkeypatch):
    sizes, submit = [], RangeReader.submit

    def counted(reader, ranges, *more):
        sizes.extend(size for _, _, size in ranges)
        return submit(reader, ranges, *more)

    monkeypatch.setattr(RangeReader, "submit", counted)
    list(module(videos, EveryKthFrame(4, ["video"])).val_dataloader())
    assert sum(sizes) == sum(len(range(0, length, 4)) for length in LENGTHS) * np.prod(FRAME)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_planned_in_workers_it_gives_what_it_gives_streamed(videos, start_method):
    step = EveryKthFrame(3, ["video"])
    streamed = module(videos, T.Stream(iter), step).val_dataloader()
    data = module(videos, step, num_workers=1, multiprocessing_context=start_method, timeout=120)
    assert not streamed.planned
    assert_same(list(pickle.loads(pickle.dumps(data)).val_dataloader()), list(streamed))


def test_a_later_filter_on_another_field_stays_planned(videos):
    odd = T.Filter(lambda n: n % 2, ["n"])
    loader = module(videos, EveryKthFrame(2, ["video"]), odd).val_dataloader()
    assert loader.planned and keys(loader) == [*"13579"]


def test_a_later_filter_on_its_field_sees_the_chosen_frames(videos):
    short = T.Filter(lambda clip: len(clip) < 5, ["video"])
    assert keys(module(videos, EveryKthFrame(2, ["video"]), short).val_dataloader()) == [*"248"]


def test_a_subclass_that_replaces_the_call_is_not_planned_as_its_parent(videos):
    class Reversed(EveryKthFrame):
        def __call__(self, samples):
            return (sample | {"video": sample["video"][::-1].copy()} for sample in samples)

    loader = module(videos, Reversed(2, ["video"]), batch_size=1).val_dataloader()
    assert not loader.planned
    assert np.array_equal(next(iter(loader))["video"][0], video(0)[::-1])


def test_frames_outside_the_video_are_refused(videos):
    class TooFar(EveryKthFrame):
        def plan(self, items, stored):
            return T.Frames(self.fields, lambda *_: range(10))

    with pytest.raises(ConfigError, match=r"TooFar.*of the 9 frames of '0'"):
        list(module(videos, TooFar(1, ["video"])).val_dataloader())


def test_a_step_can_choose_items_by_stored_fields(tmp_path):
    class SortedByLabel(T.Transform):
        fields = ("label",)

        def __call__(self, samples):
            raise AssertionError("A planned step is not run.")

        def plan(self, items, stored):
            labels = stored.evaluate(lambda sample: sample["label"])
            return items.select(np.argsort(labels, kind="stable"))

    loader = module(write_numbered(tmp_path, 7), SortedByLabel()).val_dataloader()
    assert len(loader) == 4 and keys(loader) == [*"0361425"]


def test_methods_that_only_share_the_protocols_names_are_left_alone(tmp_path):
    class Echo:
        def effect(self, signal):
            return signal + 1

        def __call__(self, signal):
            return self.effect(signal)

    class Route(T.Transform):
        def effect(self):
            return "none"

        def plan(self):
            raise AssertionError("This is the user's own method.")

        def __call__(self, samples):
            return samples

    steps = T.SimpleTransform({"x": Echo()}, False), Route()
    [batch] = module(write_numbered(tmp_path, 2), *steps).val_dataloader()
    assert batch["x"][:, 0].tolist() == [1, 2]


class Planned(T.Transform):
    """Plans by a function of the step, the items and the stored fields."""

    def __init__(self, function, fields=()):
        self.function, self.fields, self.rng = function, fields, np.random.default_rng()

    def __call__(self, samples):
        raise AssertionError("A planned step is not run.")

    def plan(self, items, stored):
        return self.function(self, items, stored)


class Adds(T.Transform):
    one_to_one, fields = True, ("video",)

    def __init__(self, function, effect):
        self.function, self.declared = function, effect

    def __call__(self, samples):
        return (sample | {"more": self.function(sample["video"])} for sample in samples)

    def effect(self):
        return self.declared


@pytest.mark.parametrize(
    "earlier",
    [
        Adds(len, T.Effect(writes=("more",))),
        Adds(np.negative, T.Effect(writes=("more",), framewise=True)),
        Adds(np.asarray, T.Effect(writes=(), copies={"video": "more"})),
    ],
)
def test_an_earlier_step_that_reads_the_video_gets_all_of_it(videos, earlier):
    steps = earlier, EveryKthFrame(3, ["video"])
    first = next(iter(module(videos, *steps).val_data_iterator()))
    assert_same(first["more"], earlier.function(video(0)))
    assert_same(first["video"], video(0)[::3])


@pytest.mark.parametrize(
    "plan",
    [
        lambda _, items, stored: items.select([True, False]),
        lambda _, items, stored: items.select([-1]),
        lambda _, items, stored: items.select([0, 4]),
        lambda _, items, stored: items.select([0.5]),
        lambda _, items, stored: items.resample([[0], [4]], [1, 1], 4),
        lambda _, items, stored: items.repeat().select([0]),
        lambda _, items, stored: items.resample([[0], []], [1, 1], 4),
        lambda _, items, stored: T.Buckets(np.ones(3), 1, None),
        lambda _, items, stored: T.Frames(["video"], lambda *_: [0, 1]),
        lambda _, items, stored: T.Frames(["video"], lambda *_: 1 / 0),
        lambda _, items, stored: T.Frames(["video"], None, lambda length: -1),
    ],
)
def test_a_mistake_in_a_plan_is_an_error_that_names_the_step(videos, plan):
    with pytest.raises(ConfigError, match=r"step '2' \(Planned\)"):
        list(module(videos, T.Skip(2), T.Take(4), Planned(plan)).val_dataloader())


def test_items_from_before_the_span_cannot_be_reached(videos):
    with pytest.raises(ConfigError, match="start"):
        module(videos, T.Skip(5), Planned(lambda _, items, __: items.span(-2))).val_dataloader()


def test_an_item_that_is_selected_again_is_augmented_anew(tmp_path):
    steps = Planned(lambda _, items, __: items.select([1, 0, 1, 1])), T.Map(jitter, [], False)
    [batch] = module(write_numbered(tmp_path, 2), *steps, batch_size=4).val_dataloader()
    assert batch["__key__"] == [*"1011"] and len(set(batch["noise"].tolist())) == 4


@pytest.mark.parametrize("draw", [lambda step: step.rng.random(), lambda _: np.random.rand()])
def test_random_plans_and_frames_follow_the_seed_alone(videos, draw):
    def some(step, items, stored):
        return items.select(np.argsort([draw(step) for _ in range(items.size)])[:8])

    def frames(step, items, stored):
        def choose(key, length, clip, seed):
            return range(length)[int(draw(step) * length) :][:1]

        return T.Frames(["video"], choose, lambda length: 3)

    def epochs(workers):
        steps = Planned(some), Planned(frames, ("video",))
        data = module(videos, steps[1], steps[0], num_workers=workers, shuffle_train=False)
        loader = data.train_dataloader()
        return [[batch["video"][:, 0, 0, 0, 0].tolist() for batch in loader] for _ in range(2)]

    first, second = epochs(0)
    assert first != second and epochs(2) == [first, second]


class PerVideo(P.NormalizeImage):
    def __call__(self, video):
        return super().__call__(video.max() - video)


@pytest.mark.parametrize("step", [EveryKthFrame(5, ["video"]), T.SampleSlices(1, ["video"])])
def test_a_subclass_that_only_inherits_framewise_stays_planned_and_gets_whole_videos(videos, step):
    steps = T.SimpleTransform({"video": PerVideo()}, False), step
    loader = module(videos, *steps).val_dataloader()
    assert loader.planned
    assert_same(list(loader), list(module(videos, T.Stream(iter), *steps).val_dataloader()))


def test_a_subclass_can_say_whether_it_is_framewise(videos):
    class Sure(PerVideo):
        framewise = True

    class Not(P.NormalizeImage):
        framewise = False

    class Shortens(P.NormalizeImage):
        def __call__(self, video):
            return super().__call__(video[1:])

    def loader(kind):
        steps = T.SimpleTransform({"video": kind()}, False), EveryKthFrame(5, ["video"])
        return module(videos, *steps, batch_size=1).val_dataloader()

    assert not loader(Not).planned
    assert next(iter(loader(Sure)))["video"].max() == pytest.approx(5 / 255)  # Of frames 0 and 5.
    with pytest.raises(TransformError, match="changed the length of 'video'"):
        next(iter(loader(Shortens)))
