"""Two writers meet at a split: any kinds, in any interleaving, and killed at any point."""

import functools
import itertools
import os
import random
import shutil

import pytest

from ocl_data.errors import ConflictError
from tests.support.stepping import Stepped, is_change
from tests.support.writers import KINDS, Writers, assert_plain_tars_hold_the_split, content

DRAWS = int(os.environ.get("OCL_DATA_DRAWS", 1))  # Multiplies the number of cases.
PAIRS = list(itertools.combinations_with_replacement(KINDS, 2))
PAIRS += [("index", kind) for kind in ("index", "write", "update", "derive")]
MINIO = pytest.param("minio", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return Writers(tmp_path_factory.mktemp("writers"))


@pytest.fixture
def storage(request):
    """`bare` is a disk without locks or hard links. On `nfs`, each node has locks of its own."""
    if request.param == "minio":
        request.getfixturevalue("minio")
    return request.param


def interleave(rng, running, lengths):
    """A few long stretches, which leave a writer far behind, or many short ones."""
    for stretch in range(rng.choice([2, 2, 3, 4, 30])):
        process, length = running[stretch % 2], lengths[stretch % 2]
        if stretch == 1 and rng.random() < 0.4:
            process.run()
        process.run(rng.randint(0, length if stretch < 2 else length // 4))
        if rng.random() < 0.6:  # Standing still just before a change is the hardest case.
            process.run(until=is_change)
        if stretch < 4 and rng.random() < 0.2:
            process.kill()
    while not all(process.outcome for process in running):
        for process in running:
            assert len(process.run(rng.choice([3, 300])).steps) < 20_000


def explanations(world, start, writers, outcomes):
    """The serial orders in which the writers would end as they did, and the split after each.

    A writer that got a ConflictError is in none of them. Another error must be the refusal that
    the writer gets in that order, as when it drops a column that the other has just dropped.
    """
    for order in [(), (0,), (1,), (0, 1), (1, 0)]:
        results, left = world.serial(start, tuple(writers[n] for n in order))
        ended = dict(zip(order, results, strict=True))
        if all(
            outcome == "killed"
            or (isinstance(outcome, ConflictError) and n not in ended)
            or ended.get(n) == (outcome if outcome == "done" else type(outcome))
            for n, outcome in enumerate(outcomes)
        ):
            yield tuple(writers[n] for n in order), left


def judge(world, start, writers, url, outcomes):
    """The split is what some serial order gives, also after a rerun and a compaction."""
    case, found = f"{writers} on {start!r} ended with {outcomes}", content(url)
    orders = [o for o, left in explanations(world, start, writers, outcomes) if left == found]
    assert orders, case
    again = tuple(w for w, outcome in zip(writers, outcomes, strict=True) if outcome != "done")
    again += (("compact", 0),)
    results = [world.attempt(writer, url) for writer in again]
    expected = [world.serial(start, order + again) for order in orders]
    assert (results, content(url)) in [(r[-len(again) :], left) for r, left in expected], case
    if start not in ("foreign", "indexed"):
        assert_plain_tars_hold_the_split(url)


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@pytest.mark.parametrize("storage", ["disk", "bare", "nfs", MINIO], indirect=True)
def test_two_writers_end_as_if_they_had_taken_turns(world, storage, kinds):
    starts = ["changed"] * 2 + ["written"] * ("drop" not in kinds)
    starts += ["empty"] * 2 * (set(kinds) <= {"convert", "write"})
    for draw in range(DRAWS * (2 if storage == "bare" else 1)):
        rng = random.Random(f"{storage} {kinds} {draw}")
        start = rng.choice(["foreign", "indexed"] if "index" in kinds else starts)
        writers = [(kind, rng.randrange(3)) for kind in rng.sample(kinds, 2)]
        lengths = [len(world.steps(start, writer)) for writer in writers]
        url = world.copy(start, remote=storage == "minio")
        settings = {"bare": storage == "bare", "elsewhere": rng.random() < 0.5}
        if storage == "nfs":
            settings = {"bare": "nfs", "elsewhere": True}
        first, second = (functools.partial(world.write, writer) for writer in writers)
        with Stepped(first, url, **settings) as one, Stepped(second, url, **settings) as other:
            interleave(rng, [one, other], lengths)
        judge(world, start, writers, url, [one.outcome, other.outcome])


LATE = {  # The split, the writer that stands still, the file that it is about to change, the other.
    "new shard": ("empty", ("write", 1), "shard-000001.tar", ("convert", 1)),
    "manifest": ("written", ("update", 0), "ocl-manifest.json", ("update", 2)),
    "manifest of an old count": ("written", ("update", 0), "ocl-manifest.json", ("write", 0)),
    "folded shard": ("changed", ("compact", 0), "shard-000000.tar", ("write", 0)),
    "surplus shard": ("written", ("write", 1), "shard-000000.tar", ("write", 0)),
    "old index": ("written", ("write", 1), "delete index-", ("write", 3)),
    "old column": ("changed", ("write", 1), "versions/000002.json", ("derive", 0)),
}


def test_a_late_receipt_does_not_vouch_for_a_deleted_shard(world):
    url, convert = world.copy("written"), functools.partial(world.write, ("convert", 0))
    with Stepped(convert, url, bare=True) as late:
        late.run(until=lambda what: what.startswith("os.rename") and "shard-000000" in what).run(2)
        assert world.attempt(("compact", 0), url) == "done"
        with Stepped(convert, url, bare=True) as later:
            later.run(until=lambda what: what.startswith("os.rename") and "000001.receipt" in what)
            assert isinstance(late.run().outcome, ConflictError)
            assert later.run().outcome == "done"
    assert content(url) == world.serial("written", (("convert", 0),))[1]


def test_a_slow_writer_cannot_harm_a_column_on_another_disk(world, tmp_path):
    url = world.copy("changed")
    os.symlink(shutil.move(f"{url}/columns", tmp_path), f"{url}/columns")
    with Stepped(functools.partial(world.write, ("compact", 0)), url, bare="nfs") as late:
        late.run(until=lambda what: what == "os.rename /columns/c/shard-000000.tar")
        assert not late.outcome
        for writer in (("drop", 0), ("derive", 0), ("compact", 0)):
            with Stepped(functools.partial(world.write, writer), url, bare="nfs") as other:
                assert other.run().outcome == "done"
        acknowledged = content(url)
        assert isinstance(late.run().outcome, ConflictError)
    assert content(url) == acknowledged


@pytest.mark.parametrize("name", LATE)
@pytest.mark.parametrize("storage", ["bare", MINIO], indirect=True)
def test_a_slow_writer_cannot_harm_one_that_overtook_it(world, storage, name):
    start, slow, file, fast = LATE[name]

    def is_the_step(what):
        deletes = what.startswith(("os.remove", "DeleteObject"))
        wanted = file.removeprefix("delete ")
        return is_change(what) and f"/{wanted}" in what and (deletes or wanted == file)

    url, bare = world.copy(start, remote=storage == "minio"), storage == "bare"
    with Stepped(functools.partial(world.write, slow), url, bare=bare) as late:
        assert not late.run(until=is_the_step).outcome
        with Stepped(functools.partial(world.write, fast), url, bare=bare) as other:
            assert other.run().outcome == "done"
        acknowledged = content(url)
        if fast[0] != "update":
            assert_plain_tars_hold_the_split(url)
        late.run()
    if late.outcome != "done" or slow[0] != "update":
        assert content(url) == acknowledged
    judge(world, start, [slow, fast], url, [late.outcome, "done"])
