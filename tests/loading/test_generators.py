"""Generators that steps hold, and the global ones beside other threads."""

import functools
import pickle
import random
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch

import ocl_data
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.loading import own_generators
from tests.support.data import write_numbered

pytestmark = pytest.mark.timeout(120)
PASS = T.Stream(lambda samples: samples)
RNG = np.random.default_rng()
helpers = types.ModuleType("helpers")
helpers.rng = random.Random()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 12)


class Flip:
    """Holds generators as a transform of Albumentations does."""

    def __init__(self):
        self.set_random_seed(None)

    def set_random_seed(self, seed):
        self.random_generator, self.py_random = np.random.default_rng(seed), random.Random(seed)

    def __call__(self):
        return [self.random_generator.random(), self.py_random.random()]


class Blur(Flip):
    pass


class Compose(Flip):
    def __init__(self, transforms, seed=None):
        self.transforms = transforms
        for holder in (self, *transforms):
            holder.set_random_seed(seed)

    def __call__(self):
        return [value for transform in self.transforms for value in transform()]


class Slotted:
    __slots__ = ("_rng", "unset")

    def __init__(self):
        self._rng = np.random.RandomState()

    def draw(self):
        return [self._rng.rand(), self._rng.normal()]


def with_everything():
    """A function that draws from a generator in every kind of place, each with a fresh state."""

    class Base:
        shared = np.random.Generator(np.random.Philox())

    class Derived(Base):
        def __call__(self):
            return self.shared.random()

    def partly(rng, other):
        return [rng.random(), other.rand()]

    compose, slotted, derived = Compose([Flip(), Blur()]), Slotted().draw, Derived()
    partial = functools.partial(
        partly, random.Random(), other=np.random.RandomState(np.random.SFC64())
    )
    nested = {"a": [(types.SimpleNamespace(rng=torch.Generator()),)]}
    nested["a"][0][0].rng.seed()
    methods = random.Random().random, np.random.default_rng().random
    RNG.random()

    def draw(default=random.Random()):  # noqa: B008
        by_torch = torch.rand((), dtype=torch.float64, generator=nested["a"][0][0].rng).item()
        named = [RNG.random() for _ in "a"]
        plain = derived(), default.random(), by_torch, *(method() for method in methods)
        return [*compose(), *slotted(), *partial(), *named, *plain]

    return draw


def adding(draw, batch=False):
    return T.Map(lambda sample: sample | {"drawn": np.float64(draw())}, [], batch)


def module(data, steps=(), workers=0, **options):
    return WebdatasetDataModule(data, data, None, 3, None, steps, steps, workers, **options)


def drawn(made, epochs=2):
    loader = made.train_dataloader()
    batches = (made.apply_device_transforms(batch) for _ in range(epochs) for batch in loader)
    return np.vstack([batch["drawn"] for batch in batches])


def by_collate_fn(data, draw, workers, **options):
    made = module(data, (), workers, **options)
    made.collate_fn = lambda samples: {"drawn": draw()}
    return made


def by_dataset(data, draw, workers, **options):
    class Dataset:
        def __len__(self):
            return 12

        def __getitem__(self, number):
            return {"drawn": np.float64(draw())}

    return module(Dataset(), (), workers, **options)


PLACES = {
    "sample step": lambda data, draw, n, **o: module(data, [adding(draw)], n, **o),
    "batch step": lambda data, draw, n, **o: module(data, [adding(draw, True)], n, **o),
    "device step": lambda data, draw, n, **o: module(
        data, (), n, device_transforms=[adding(draw, True)], **o
    ),
    "collate_fn": by_collate_fn,
    "dataset": by_dataset,
    "streamed": lambda data, draw, n, **o: module(data, [PASS, adding(draw)], n, **o),
    "generator": lambda data, draw, n, **o: module(
        data, [T.Stream(lambda given: (s | {"drawn": np.float64(draw())} for s in given))], n, **o
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_draws_are_new_each_time_and_follow_from_the_seed(data, place):
    def run(workers, **options):
        return drawn(PLACES[place](data, with_everything(), workers, **options))

    first = run(2)
    assert len(np.unique(first)) == first.size >= 8 * 14
    assert (run(2, persistent_workers=True) == first).all()
    assert not np.isin(run(0, seed=1), first).any()
    assert (np.sort(run(0), 0) == np.sort(first, 0)).all()


def test_spawned_workers_draw_the_same(data):
    def steps():
        own, held = with_everything(), (np.random.rand, random.random)
        return [adding(lambda: [*own(), *(draw() for draw in held)])]

    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    assert (drawn(module(data, steps(), 1, **options)) == drawn(module(data, steps()))).all()


def test_a_generator_is_found_through_a_module():
    assert [found.generator for found in own_generators.find(lambda: helpers.rng.random())] == [
        helpers.rng
    ]
    assert not list(own_generators.find([random.SystemRandom(), torch.default_generator]))


def test_a_derived_column_does_not_depend_on_workers(tmp_path):
    def derived(workers):
        draw, folder = with_everything(), write_numbered(tmp_path / str(workers), 6, 2)
        ocl_data.derive(folder, "c", lambda s: {"drawn": np.float64(draw())}, workers=workers)
        return np.stack([sample["drawn"] for sample in ocl_data.open_shards(folder)])

    first = derived(0)
    assert len(np.unique(first)) == first.size and (derived(2) == first).all()


def test_the_consumer_keeps_its_own_state_of_a_shared_generator(data):
    rng = np.random.default_rng(3)
    mine = [rng.random() for _ in module(data, [adding(rng.random)]).train_dataloader()]
    assert mine == np.random.default_rng(3).random(4).tolist()


def test_global_draws_do_not_depend_on_own_generators(data):
    def plain():
        return [random.random(), np.random.rand(), torch.rand(()).item()]

    own = with_everything()
    both = drawn(module(data, [adding(lambda: own() and plain())]))
    assert (both == drawn(module(data, [adding(plain)]))).all()


def test_what_was_seeded_alike_stays_alike_but_not_the_transforms_of_one_compose(data):
    image, mask = Compose([Blur(), Flip()], seed=5), Compose([Flip()], seed=5)
    one, other = random.Random(1), random.Random(1)
    found = drawn(module(data, [adding(lambda: [*image(), one.random(), other.random(), *mask()])]))
    assert (found[:, [4, 2, 3]] == found[:, 5:]).all()
    assert len(np.unique(found[:, :5])) == found[:, :5].size


def test_two_steps_may_share_a_generator_but_not_a_seed(data):
    def steps(first, second):
        later = T.Map(lambda s: s | {"drawn": np.r_[s["drawn"], second.random()]}, [], False)
        return [adding(first.random), later]

    with pytest.raises(ConfigError, match=r"'0' and '1' each hold .* the same seed"):
        drawn(module(data, steps(np.random.default_rng(4), np.random.default_rng(4))))
    found = drawn(module(data, steps(shared := np.random.default_rng(4), shared)))
    assert len(np.unique(found)) == found.size


@pytest.mark.parametrize("leading", [[], [PASS]], ids=["planned", "streamed"])
def test_opencv_is_seeded_apart_from_the_consumers_draws(data, leading):
    def draw():
        return cv2.randn(np.zeros((1, 2)), 0, 1).ravel()

    def own_draws(seed):
        cv2.setRNGSeed(5)
        return np.stack([draw() for _ in module(data, steps, seed=seed).train_dataloader()])

    steps = [*leading, adding(draw)]
    first = drawn(module(data, steps, 1))
    assert len(np.unique(first)) == first.size and (drawn(module(data, steps)) == first).all()
    assert (own_draws(0) == own_draws(1)).all() and len(np.unique(own_draws(0))) == 8


def test_a_module_with_device_steps_can_be_pickled_after_use(data):
    made = module(data, device_transforms=[T.Map(P.AddFields({"drawn": [1.0]}), [], True)])
    assert (drawn(made) == drawn(pickle.loads(pickle.dumps(made)))).all()


FIXED = T.Map(P.RenameFields({"x": "y"}), ["x"], False)


@pytest.mark.parametrize("steps", [[], [FIXED], [T.Shuffle(4), FIXED, T.Take(7)]])
def test_without_a_random_step_the_global_generators_are_never_touched(data, steps, monkeypatch):
    made = module(data, steps, device_transforms=[T.DuplicateFields({"__key__": "k"}, True)])
    loader = made.val_dataloader()
    for owner, names in ((random, ["seed", "setstate"]), (np.random, ["seed", "set_state"])):
        for name in names:
            monkeypatch.setattr(owner, name, None)
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("error", RuntimeWarning)
        batches = thread.submit(lambda: list(map(made.apply_device_transforms, loader))).result()
    assert sum(len(batch["k"]) for batch in batches) in (7, 12)


def test_random_steps_beside_threads_warn_unless_workers_run_them(data):
    steps, ended = [adding(np.random.rand)], threading.Event()
    with pytest.warns(RuntimeWarning, match="threads"), ThreadPoolExecutor(1) as thread:
        thread.submit(drawn, module(data, steps)).result()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ended.wait, 60)
        with pytest.warns(RuntimeWarning, match="threads"):
            drawn(module(data, steps))
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            drawn(module(data, [*steps, PASS], 1))
        ended.set()


def test_a_planned_filter_with_its_own_generator_keeps_the_same_samples_on_every_rank():
    def kept():
        own = np.random.default_rng()
        steps = [T.Filter(lambda x: own.random() < 0.5, ["x"])]
        made = WebdatasetDataModule(None, [{"x": 0}] * 60, eval_transforms=steps, num_workers=0)
        return [key for batch in made.val_dataloader() for key in batch["__key__"]]

    assert kept() == kept() and 10 < len(kept()) < 50
