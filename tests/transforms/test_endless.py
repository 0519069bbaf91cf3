import itertools

import pytest

from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, OclDataError
from ocl_data.steps import endless

pytestmark = pytest.mark.timeout(60)
SAMPLES = [{"x": n, "parts": []} for n in range(8)]
ENDLESS = T.Pipe(SAMPLES).repeat()
NOTHING, PASS = T.Filter(lambda x: False, ["x"]), T.Stream(lambda samples: samples)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(endless, "PATIENCE_ITEMS", 20)
    monkeypatch.setattr(endless, "PATIENCE_SECONDS", 0)


def drop(samples):
    return (sample for sample in samples if sample is None)


class Drops(T.Transform):
    def __call__(self, samples):
        yield from drop(samples)


class DropsInItsOwnPipe(T.Transform):
    def __call__(self, samples):
        return T.Pipe(lambda: drop(samples))


DROPPING = [NOTHING, T.Stream(drop), T.Unbatch("parts"), Drops(), DropsInItsOwnPipe()]


def first_batches(source, steps, workers=0, **options):
    made = WebdatasetDataModule(source, None, None, 2, None, steps, None, workers, **options)
    return list(itertools.islice(made.train_dataloader(), 4))


@pytest.mark.parametrize("step", DROPPING, ids=lambda step: type(step).__name__)
@pytest.mark.parametrize("before", [[], [PASS]], ids=["planned repeat", "streamed repeat"])
def test_a_step_that_drops_everything_is_named(step, before):
    pattern = rf"'(few\.)?{len(before) + 1}' \({type(step).__name__}\) .* run for ever"
    steps = [*before, T.Repeat(), step]
    with pytest.raises(OclDataError, match=pattern):
        first_batches(SAMPLES, [*steps, T.Take(4)])
    parts = {"few": {"shards": SAMPLES, "weight": 1}, "more": {"shards": SAMPLES, "weight": 1}}
    with pytest.raises(OclDataError, match=pattern):
        first_batches(Mix(parts=parts, size=8), steps, workers=1)
    parts["few"]["transforms"] = steps
    with pytest.raises(OclDataError, match=pattern):
        first_batches(Mix(parts=parts, size=8), [])


def test_skipping_every_sample_as_bad_ends_too():
    def refuse(sample):
        raise DataError("damaged")

    for steps in (
        [T.Map(refuse, [], False), T.Repeat(), PASS],
        [T.Repeat(), PASS, T.Map(refuse, [], False)],
    ):
        with pytest.raises(ConfigError, match="run for ever"):
            first_batches(SAMPLES, steps, on_error="skip")


@pytest.mark.parametrize(
    "pipe",
    [
        ENDLESS.filter(lambda item: False),
        ENDLESS.flatmap(lambda item: []),
        ENDLESS.then(drop),
        ENDLESS.then(list),
        ENDLESS.shuffle(4).batch(3).then(drop).take(1),
        ENDLESS.zip(T.Pipe(range(3)).repeat(), mode="shortest").then(drop),
        T.Pipe(range(50)).interleave(ENDLESS).then(drop),
        Drops()(ENDLESS),
    ],
)
def test_pipes(pipe):
    with pytest.raises(ConfigError, match="run for ever"):
        next(iter(pipe))


def test_what_ends_or_only_holds_items_back_is_no_error():
    assert not list(ENDLESS.take(200).then(drop))
    assert not list(T.Pipe(SAMPLES).repeat(30).then(drop))
    assert not list(ENDLESS.zip(range(200), mode="shortest").then(drop))
    assert next(iter(ENDLESS.then(T.Shuffle(200)).then(T.Skip(203)))) in SAMPLES
    assert (
        list(
            itertools.islice(T.Pipe(range(100)).shuffle(100).repeat().filter(lambda n: n == 7), 30)
        )
        == [7] * 30
    )
    assert first_batches(SAMPLES, [T.Repeat(), T.Shuffle(200)])[3]["batch_size"] == 2
    part = {"shards": SAMPLES, "weight": 1, "transforms": [T.Repeat(), PASS]}
    with pytest.raises(ConfigError, match="no full batch"):
        first_batches(Mix(parts={"a": part}, size=200), [NOTHING])
