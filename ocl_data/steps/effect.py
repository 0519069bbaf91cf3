"""How a step or a function tells the loader what it does, so that none is known by its class."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ocl_data.types import Kind, Sample


@dataclass(frozen=True)
class Effect:
    """What a step or a function does to a sample. Return it from a method `effect()`.

    By default it may change any field, draw, keep arrays and move pixels. A subclass that replaces
    `__call__` gets the defaults again, unless it has an `effect` of its own. Any other subclass
    without one may draw and keep arrays. `effect = Parent.effect` says that it does as its parent.

    Attributes:
        reads: The fields that it reads. By default, the step's `fields`.
        requires: It fails without those fields, so the loader checks that they are stored.
        writes: The fields that it changes, adds or removes. None stands for any.
        renames: Old names to new ones.
        copies: Fields to the further names that it gives them.
        draws: It may use the global random generators, which are then seeded for each sample.
            "torch": only torch's, which saves seeding the others.
        keeps_results: It may hold on to an array, so earlier steps must not write into the batch.
        framewise: It treats each frame of a video alone, so frames can be chosen before it runs.
            "inherited": only its parent class said so, and it is run on whole videos.
        moves_pixels: It may flip, crop or cut what it reads. "together": all fields alike.
        counts_split: It goes by positions in the whole split, and not in one worker's share.
        endless: True if it makes a stream endless, and False if it ends one.
        needs: Fields that a sample may lack, but not a whole split, each with advice for the error.
            They must be stored, unless an earlier step declares that it makes them.
        refuses: Names of splits on which its result would be wrong, each with the reason.
        kinds: The kinds of the fields that it makes or converts. All others keep theirs, so {}
            says that none changes. A function of one value gives just the kind of its result.
            By default, kinds are only assumed to stay.
        per_frame: Likewise, for fields that gain or lose the axis of the frames.
        frame_axes: Of those that are `per_frame`: how many axes count frames, if several do.
        uses: The fields whose values it uses or replaces, if those are fewer than it reads and
            writes. To rename, copy or drop a field, or to take its `shape`, is no use.
        takes_runs: Planes of objects that it uses up, and also takes as `Runs` if it comes first.
        only_cuts: Of a step that plans `Frames`: all that it does to the fields that it reads is to
            index their first axis. Later functions can then be precomputed.
        screen: A stream ends at its first error, so with on_error="skip", True has samples that
            lack the step's `fields` skipped before it. A function is first called on each sample
            too, and returns the sample to go on with or raises a `DataError`.
    """

    reads: tuple[str, ...] = ()
    requires: bool = False
    writes: tuple[str, ...] | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    copies: Mapping[str, str] = field(default_factory=dict)
    draws: bool | Literal["torch"] = True
    keeps_results: bool = True
    framewise: bool | Literal["inherited"] = False
    moves_pixels: bool | Literal["together"] = True
    counts_split: bool = False
    endless: bool | None = None
    needs: Mapping[str, str] = field(default_factory=dict)
    refuses: Mapping[str, str] = field(default_factory=dict)
    kinds: Mapping[str, str | Kind | None] | str | Kind | None = None
    per_frame: Mapping[str, bool] | bool | None = None
    uses: tuple[str, ...] | None = None
    takes_runs: tuple[str, ...] = ()
    screen: bool | Callable[[Sample], Sample] = False
    only_cuts: bool = False
    frame_axes: Mapping[str, int] = field(default_factory=dict)


# Of a step that only chooses samples or their order.
CHOOSES = Effect(requires=True, writes=(), draws=False, keeps_results=False, moves_pixels=False)


def _by_attributes(function: object) -> Effect:
    framewise, in_place = (getattr(function, n, False) for n in ("framewise", "keeps_geometry"))
    return Effect(framewise=bool(framewise), moves_pixels=not in_place)


class Deterministic:
    """A function that draws no random numbers, keeps no result and changes no field's kind."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Deterministic in cls.__bases__ and "effect" not in vars(cls):
            cls.effect = Deterministic.effect  # type: ignore[method-assign]

    def effect(self) -> Effect:
        return replace(_by_attributes(self), draws=False, keeps_results=False, kinds={})


def has_method(declarer: object, name: str, arguments: int) -> bool:
    """False if it takes other arguments, as a method that was written for something else."""
    method = getattr(type(declarer), name, None)
    return inspect.isfunction(method) and len(inspect.signature(method).parameters) == arguments + 1


def still_holds(declarer: object, method: str, behaviour: tuple[str, ...] = ()) -> bool:
    """Whether no subclass has replaced the behaviour that `method` was written for."""
    classes = type(declarer).__mro__
    declared = next(number for number, kind in enumerate(classes) if method in vars(kind))
    for name in ("__call__", "apply", "forward", *behaviour):
        written = [
            number
            for number, kind in enumerate(classes)
            if name in vars(kind) and not getattr(vars(kind)[name], "__isabstractmethod__", False)
        ]
        if len(written) > 1 and written[0] < declared:
            return False
    return True


def declares(declarer: object, method: str, arguments: int) -> bool:
    return has_method(declarer, method, arguments) and still_holds(declarer, method)


def effects_of(declarer: Any) -> list[Effect]:
    """What a step or a function does, in one effect or in one for each of its fields."""
    kind, default = type(declarer), _by_attributes(declarer)
    declared: Any = kind.effect(declarer) if has_method(declarer, "effect", 0) else None
    effects: list[Effect] = list(declared) if isinstance(declared, list | tuple) else [declared]
    if not all(isinstance(one, Effect) for one in effects):
        return [default]  # A plain function has only those attributes.
    if not still_holds(declarer, "effect", ("cut",)):
        inherited = default.framewise and "framewise" not in vars(declarer)
        if inherited and not still_holds(declarer, "framewise"):
            default = replace(default, framewise="inherited")
        kept = ("reads", "counts_split", "endless", "needs", "refuses", "screen")  # Still safe.
        return [replace(default, **{name: getattr(one, name) for name in kept}) for one in effects]
    if "effect" in vars(kind):
        return effects
    # A subclass may do either in any method that it has replaced.
    return [replace(one, draws=True, keeps_results=True) for one in effects]


def values_used(declarer: Any, declared: Collection[str] = ()) -> set[str] | None:
    """The fields whose values a step or a function uses or replaces. None stands for any.

    The answer is the effects' `uses`, or else follows from what they read and write and the
    `declared` fields.
    """
    found = set[str]()
    for effect in effects_of(declarer):
        if effect.uses is not None:
            found.update(effect.uses)
        elif effect.writes is None:
            return None
        else:
            found |= {*(effect.reads or declared), *effect.writes}
    return found
