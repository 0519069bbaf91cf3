"""`Pipe`: a lazy stream that can be iterated again, saved and resumed."""

import builtins
import itertools
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from ocl_data.errors import ConfigError, DataError, NotFoundError, require_count, require_positive
from ocl_data.plan.seeds import derive_seed
from ocl_data.shards.limits import Limits
from ocl_data.shards.read import locations
from ocl_data.shards.read.catalog import Catalog
from ocl_data.shards.read.stream import StreamReader
from ocl_data.shards.view import Shards, checked_reader
from ocl_data.steps import context, endless, streams
from ocl_data.steps.context import Asking, Context
from ocl_data.storage import RangeReader, Store, urls
from ocl_data.storage.lines import read_lines
from ocl_data.types import Location, Url, names


class Pipe:
    """A lazy stream. Every operation returns a new Pipe and leaves this one as it is.

    Inside a loader, the split's seed and shuffle switch govern every Pipe, also one that is made
    while iterating. Outside, a Pipe draws a seed once and repeats its order on every pass. Used
    twice in one expression, it has one order, except for what a `map` or `flatmap` draws itself.

    Args:
        source: An iterable, such as a range, a sequence or an array, or a function that returns
            a new iterable for each pass.
    """

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]) -> None:
        self._resumable: bool = getattr(source, "_resumable", True)
        self._make: Callable[[], Iterable[Any]]
        if isinstance(source, Iterator):
            self._make = streams.once(source, "An iterator")
        elif isinstance(source, Iterable):
            self._make = lambda: source
        elif hasattr(source, "__getitem__") and hasattr(source, "__len__"):
            self._make = lambda: (source[number] for number in range(len(source)))
        else:
            self._make = source
        # Pipes that are made from one Pipe see it in one order, whatever they go on to do.
        self._parent = source if isinstance(source, Pipe) else None
        self._depth: int = self._parent._depth if self._parent else 0
        self._seed: int | None = None
        self._position = self._resume_at = 0

    @classmethod
    def from_glob(cls, pattern: Url, storage_options: Mapping[str, Any] | None = None) -> "Pipe":
        """The paths or URLs that match, sorted."""
        found = Store(storage_options).glob(urls.normalise(pattern))
        if not found:
            raise NotFoundError(urls.redact(f"Nothing matches {pattern}. Check the pattern."))
        return cls(found)

    @classmethod
    def from_lines(
        cls, url: Url, encoding: str | None = None, storage_options: Mapping[str, Any] | None = None
    ) -> "Pipe":
        """The lines of a text file at any fsspec URL, without their line ends."""
        place, store = urls.normalise(url), Store(storage_options)
        return cls(lambda: read_lines(store.open(place), urls.redact(place), encoding))

    @classmethod
    def from_stdin(cls) -> "Pipe":
        """The lines of standard input. They can be read once, and cannot be resumed."""
        pipe = cls(streams.once((line.rstrip("\r\n") for line in sys.stdin), "Standard input"))
        pipe._resumable = False
        return pipe

    @classmethod
    def from_shards(
        cls,
        url: Location,
        fields: Collection[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Pipe":
        """Decoded samples in stored order, also from compressed shards and those with no index."""
        store, limits = Store(storage_options), Limits()
        fields = None if fields is None else names(fields)
        opened = locations.resolve(url, store, limits)
        if isinstance(opened, Catalog):
            return cls(Shards(checked_reader(opened, fields, RangeReader(store), limits)))
        reader, tars = StreamReader(fields, store, limits), opened.urls
        if fields and (missing := reader.survey(tars, fields).missing):
            raise next(iter(missing.values()))
        return cls(lambda: (reader.decode(u, *got) for u in tars for got in reader.selected(u)))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._make()) if context.active() else self._run()

    def _own_seed(self) -> int:
        if self._seed is None:
            self._seed = self._parent._own_seed() if self._parent else random.getrandbits(63)
        return self._seed

    def _run(self) -> Iterator[Any]:
        skip, self._resume_at, self._position = self._resume_at, 0, 0
        for item in context.within(Context(self._own_seed()), self._make):
            self._position += 1
            if self._position > skip:
                yield item
        if self._position < skip:
            raise DataError(
                f"Cannot resume at item {skip}: the Pipe has only {self._position}. Load the state "
                "into a Pipe that is built as the saved one was."
            )

    def state_dict(self) -> dict[str, int]:
        """The position of the pass under way."""
        return {"seed": self._own_seed(), "position": self._resume_at or self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from a saved position. It replays, so no buffer is lost."""
        if not self._resumable:
            raise ConfigError(
                "A Pipe from standard input cannot be resumed, since what was read is gone. Save "
                "the input to a file and use `Pipe.from_lines`."
            )
        self._seed, self._resume_at = state["seed"], state["position"]

    def _then(self, make: Callable[[], Iterable[Any]], others: Iterable[Any] = ()) -> "Pipe":
        pipe = Pipe(make)
        pipe._parent, pipe._depth = self, self._depth + 1
        pipe._resumable = all(getattr(p, "_resumable", True) for p in (self, *others))
        return pipe

    def _wrapped(self, wrap: Callable[["Pipe"], Iterable[Any]]) -> "Pipe":
        """The same stream, with the same seeds, seen through `wrap`."""
        pipe = Pipe(self)
        pipe._make = lambda: wrap(self)
        return pipe

    def _through(self, step: Callable[["Pipe"], Iterable[Any]], what: str) -> Iterable[Any]:
        """What `step` makes of this stream. It fails if it drops all of an endless one."""
        guard = endless.Guard(what)
        inputs = self._wrapped(guard.inputs)
        made = link = step(inputs)
        if isinstance(made, Iterator):
            return guard.outputs(made)
        if not isinstance(made, Pipe):
            return Pipe(made)._wrapped(guard.outputs)
        while link is not inputs and isinstance(link, Pipe) and link._parent is not None:
            link = link._parent
        if link is not inputs:
            return made._wrapped(guard.outputs)
        inputs._make = lambda: self  # It is made of Pipe's operations, which guard themselves.
        return made

    def seeded(self, seed: int, *, epoch: int | None = None, shuffle: bool = True) -> "Pipe":
        """Fix the seed of everything before this point, or turn all of its shuffles off."""

        def make() -> Iterable[Any]:
            outer = context.current()
            now = outer.epoch if epoch is None else epoch
            own = derive_seed(seed, now or 0, outer.round)
            inside = Context(own, now, outer.training, shuffle and outer.shuffle, round=outer.round)
            return context.within(inside, self._make)

        return self._then(make)

    def then(self, fn: Callable[..., Iterable[Any]]) -> "Pipe":
        """Pass the whole stream through a generator function or a transform."""
        asking = Asking(fn)
        return self._then(lambda: self._through(asking, "The generator"))

    def map(self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None) -> "Pipe":
        """Replace each item by `fn(item)`. With `input_col`, do so for that one entry of it."""
        if input_col is None:
            asking = Asking(fn)
            return self._then(lambda: (asking(item) for item in self))
        target = input_col if output_col is None else output_col
        return self.map(lambda item: {**item, target: fn(item[input_col])})

    def map_dict(
        self,
        fns: Mapping[str, Callable[[Any], Any]] | None = None,
        /,
        **named: Callable[[Any], Any],
    ) -> "Pipe":
        """Replace the value of each named field by its function's result, in a shallow copy."""
        chosen = {**(fns or {}), **named}
        return self.map(lambda item: {**item, **{k: fn(item[k]) for k, fn in chosen.items()}})

    def filter(self, filter_fn: Callable[[Any], Any], input_col: Any = None) -> "Pipe":
        """Keep the items for which `filter_fn` holds, on the item or on its entry `input_col`."""

        def kept(items: Pipe) -> Iterator[Any]:
            return (x for x in items if filter_fn(x if input_col is None else x[input_col]))

        return self._then(lambda: self._through(kept, "The filter"))

    def flatmap(self, fn: Callable[..., Iterable[Any]]) -> "Pipe":
        """Replace each item by all the items of `fn(item)`."""
        return self.map(fn).unbatch()

    def named(self, *fields: str) -> "Pipe":
        """Make samples of bare items: one field for each item, or several for each tuple."""
        if len(fields) == 1:
            return self.map(lambda item: {fields[0]: item})
        return self.map(lambda items: dict(zip(fields, items, strict=True)))

    def take(self, count: int) -> "Pipe":
        """The first `count` items."""
        require_count(count=count)
        return self._then(lambda: itertools.islice(endless.finite(self), count))

    def skip(self, count: int) -> "Pipe":
        """All but the first `count` items."""
        require_count(count=count)
        return self._then(lambda: itertools.islice(self, count, None))

    def repeat(self, times: int | None = None) -> "Pipe":
        """The whole stream `times` times, or for ever. Shuffles before it differ in each round."""
        require_count(times=times)
        return self._then(lambda: streams.repeated(self, times, self._depth))

    def shard(self, count: int, index: int) -> "Pipe":
        """Every `count`-th item, beginning with item `index`."""
        if not 0 <= index < count:
            raise ConfigError(f"shard(count, index) needs 0 <= index < count, not {count, index}.")
        return self._then(lambda: itertools.islice(self, index, None, count))

    def shuffle(self, buffer_size: int = 10_000, *, seed: int | None = None) -> "Pipe":
        """Shuffle within a moving buffer, unless shuffling is turned off."""
        require_positive(buffer_size=buffer_size)
        order = streams.ShuffleOrder(seed, self._depth + 1)
        return self._then(lambda: streams.shuffled(self, buffer_size, order))

    def sort(
        self,
        key: Callable[[Any], Any] | None = None,
        buffer_size: int = 10_000,
        *,
        reverse: bool = False,
    ) -> "Pipe":
        """Sort each run of `buffer_size` items."""
        return self.batch(buffer_size).flatmap(lambda run: sorted(run, key=key, reverse=reverse))

    def enumerate(self, start: int = 0) -> "Pipe":
        """Pairs of a running number and the item."""
        return self._then(lambda: builtins.enumerate(self, start))

    def batch(self, batch_size: int, drop_last: bool = False) -> "Pipe":
        """Lists of `batch_size` items."""
        require_positive(batch_size=batch_size)
        return self._then(lambda: streams.batched(self, batch_size, drop_last))

    def unbatch(self) -> "Pipe":
        """The items of each list in turn."""

        def items(batch: Any) -> Any:
            if isinstance(batch, Mapping | str):
                raise ConfigError(
                    f"Expected a list of items but got a {type(batch).__name__}. Put it in a list."
                )
            return batch

        def flat(batches: Pipe) -> Iterator[Any]:
            return (item for batch in batches for item in items(batch))

        return self._then(lambda: self._through(flat, "The step, which makes only empty lists,"))

    def zip(
        self,
        *others: Iterable[Any],
        mode: Literal["strict", "shortest", "padded"] = "strict",
        fill: Any = None,
    ) -> "Pipe":
        """Tuples of one item from each stream. Unequal lengths are an error, cut, or padded."""
        if mode not in ("strict", "shortest", "padded"):
            raise ConfigError(f"`mode` is 'strict', 'shortest' or 'padded', not {mode!r}.")
        sources = [self, *map(Pipe, others)]
        return self._then(lambda: streams.zipped(sources, mode, fill), others)

    def concat(self, *others: Iterable[Any]) -> "Pipe":
        """This stream, then each of the others."""
        sources = [self, *map(Pipe, others)]
        return self._then(lambda: itertools.chain(*sources), others)

    def interleave(self, *others: Iterable[Any], weights: Sequence[float] | None = None) -> "Pipe":
        """Take turns among the streams, in proportion to `weights`, until all have ended."""
        sources = [self, *map(Pipe, others)]
        shares = [1.0] * len(sources) if weights is None else list(weights)
        if len(shares) != len(sources):
            raise ConfigError(f"There are {len(sources)} streams but {len(shares)} weights.")
        require_positive(**{f"weights[{n}]": share for n, share in builtins.enumerate(shares)})
        return self._then(lambda: streams.interleaved(sources, shares), others)
