"""A loader's saved state: a position in training, and what that position refers to."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ocl_data.errors import ConfigError
from ocl_data.plan.dealing import EpochSegment

VERSION = 3
_ORDER_IN_VERSION_1 = re.compile(
    r"(\d+) samples(?: in (\d+) bucketed batches)?, (\w+)(?: (\d+))? order, (planned|streamed)"
)


class Order(NamedTuple):
    """Beside the data and the seed, all that decides which samples come when."""

    samples: int
    bucketed_batches: int | None
    shuffle: str  # "stored", "global" or "window".
    window: int | None
    planned: bool

    @classmethod
    def of(cls, saved: str | Mapping[str, Any]) -> "Order":
        """Version 1 of the state holds a sentence, and later ones hold fields."""
        if not isinstance(saved, str):
            return cls(**saved)
        if not (match := _ORDER_IN_VERSION_1.fullmatch(saved)):
            raise ValueError(f"its order is {saved!r}")
        batches, window = (int(text) if text else None for text in match.group(2, 4))
        return cls(int(match[1]), batches, match[3], window, match[5] == "planned")

    def __str__(self) -> str:
        buckets = f" in {self.bucketed_batches} bucketed batches" if self.bucketed_batches else ""
        shuffle = f"window {self.window}" if self.window else self.shuffle
        kind = "planned" if self.planned else "streamed"
        return f"{self.samples} samples{buckets}, {shuffle} order, {kind}"


class Layout(NamedTuple):
    """The data and the loader that a position belongs to.

    Attributes:
        fingerprint: Of the layers that are read. Before version 3, of all layers.
        workers: None for a planned epoch, which does not depend on them.
        selection: A digest of the items that the steps planned. None before version 3.
        whole_fingerprint: Of all layers. It is not saved, and only serves to read older states.
    """

    fingerprint: str
    order: Order
    world: int
    batch: int
    workers: int | None
    length: int | None
    selection: str | None = None
    whole_fingerprint: str | None = None

    def completed_by(self, run: "Layout") -> "Layout":
        """A saved layout, with what it does not record taken from this run's."""
        saved = self._replace(whole_fingerprint=run.whole_fingerprint)
        if self.selection is None and self.fingerprint in (run.fingerprint, run.whole_fingerprint):
            return saved._replace(fingerprint=run.fingerprint, selection=run.selection)
        return saved


class Position(NamedTuple):
    epoch: int = 0
    step: int = 0
    first_step: int = 0  # The step at which the current ranks and batch size took over.
    earlier: tuple[EpochSegment, ...] = ()
    cycle: int = 0  # How often a trainer has begun the loader again within this epoch.

    @property
    def begun(self) -> bool:
        return bool(self.step or self.earlier or self.cycle)

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1)


class KeysTaken(NamedTuple):
    """A digest of the keys that one rank has taken in a streamed epoch, to check its replay by."""

    rank: int
    digest: str


class State(NamedTuple):
    seed: int
    position: Position
    layout: Layout | None  # None until there has been a loader.
    keys: KeysTaken | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values only, which `torch.load` accepts by default."""
        saved = {"version": VERSION, "seed": self.seed, **self.position._asdict()}
        saved["earlier"] = [list(segment) for segment in self.position.earlier]
        if self.layout:
            saved |= self.layout._asdict() | {"order": self.layout.order._asdict()}
            del saved["whole_fingerprint"]
        if self.keys:
            saved["keys_taken"] = list(self.keys)
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if isinstance(version, int) and version > VERSION:
            raise ConfigError(
                f"The loader state has version {version}, and this release of ocl_data reads up "
                f"to version {VERSION}. Upgrade ocl_data."
            )
        try:
            earlier = tuple(EpochSegment(*segment) for segment in saved["earlier"])
            steps = saved["epoch"], saved["step"], saved["first_step"]
            layout, keys = None, KeysTaken(*saved["keys_taken"]) if "keys_taken" in saved else None
            if "fingerprint" in saved:
                loader = saved["world"], saved["batch"], saved["workers"], saved["length"]
                order = Order.of(saved["order"])
                layout = Layout(saved["fingerprint"], order, *loader, saved.get("selection"))
            position = Position(*steps, earlier, saved.get("cycle", 0))
            return cls(saved["seed"], position, layout, keys)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"This is not the state of an ocl_data loader ({type(error).__name__}: {error}). "
                "Pass what the loader's or the DataModule's `state_dict()` returned."
            ) from None
