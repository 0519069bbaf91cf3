"""Follows fields through a chain, by the effects that its steps declare."""

from collections.abc import Iterable, Sequence

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step, effects
from ocl_data.steps.effect import Effect
from ocl_data.steps.fields import Fields
from ocl_data.types import names

_PIXEL_MAPS = ("image", "ids", "planes", "depth", "flow")


def _new_names(effect: Effect) -> list[tuple[str, str]]:
    return [*effect.renames.items(), *effect.copies.items()]


def fields_to_read(steps: Sequence[Step]) -> list[str]:
    """The stored fields that steps ask for. What a rename overwrites need not be read."""
    wanted, overwritten = list[str](), set[str]()
    for step in steps:
        for effect in effects([step]):
            read = (*names(step.transform.fields), *effect.reads)
            wanted += (field for field in read if field not in overwritten)
            overwritten |= set(effect.renames.values()) - set(effect.renames)
    return list(dict.fromkeys(wanted))


def required_fields(steps: Sequence[Step]) -> list[str]:
    """Fields that must be stored: a step fails without them, and no earlier one can make them."""
    required, made = list[str](), {"batch_size"}
    for effect in effects(steps):
        required += (field for field in effect.reads if effect.requires and field not in made)
        if effect.writes is None:
            break
        made |= {*effect.writes, *(new for _, new in _new_names(effect))}
    return required


def needed_fields(steps: Sequence[Step]) -> dict[str, str]:
    """The `needs` of the steps that no earlier one says it makes, each with its advice."""
    needed, made = dict[str, str](), set[str]()
    for effect in effects(steps):
        needed |= {field: advice for field, advice in effect.needs.items() if field not in made}
        made |= {*(effect.writes or ()), *(new for _, new in _new_names(effect))}
    return needed


def stored_name(field: str, earlier: Sequence[Effect], framewise: bool = False) -> str | None:
    """The stored field that `field` is after the `earlier` effects, if none has changed it.

    With `framewise`, changes that treat each frame alone do not count.
    """
    for effect in reversed(earlier):
        allowed = framewise and effect.framewise
        if effect.writes is None or (field in effect.writes and not allowed):
            return None
        sources = [old for old, new in _new_names(effect) if new == field]
        if not sources and field in effect.renames:
            return None
        field = sources[-1] if sources else field
    return field


def can_cut_first(fields: Sequence[str], earlier: Sequence[Effect]) -> bool:
    """Whether `earlier` effects give the same on chosen frames of `fields` as on whole videos."""
    cut = set(fields)
    for effect in reversed(earlier):
        renamed = {old for old, new in _new_names(effect) if new in cut}
        cut = renamed | cut.difference(effect.renames.values())
        used = {*effect.reads, *(effect.writes or ())}
        elsewhere = effect.reads and cut.isdisjoint(used)
        only_renames = effect.writes == () and (effect.renames or not effect.reads)
        by_frame = effect.framewise and used <= cut
        if cut & set(effect.copies) or not (elsewhere or only_renames or by_frame):
            return False
    return True


def check_alignment(
    columns: Iterable[tuple[str, str, set[str]]], stored: Fields, steps: Sequence[Step]
) -> None:
    """Refuse steps that could flip or crop a picture apart from what was computed for it.

    Each of `columns` has a name, its picture, and the fields that must move alike.
    """
    for column, picture, tied in columns:
        unplaced = {name for name, info in stored.items() if info.holds("label", "text")}
        _check_tied(f"The column {column!r}", picture, tied - unplaced, stored, steps)
    read = {name: info for name, info in stored.items() if info.read}
    for name, info in read.items():
        if info.holds("features") and info.kind and (of := info.kind.of) and of in read:
            _check_tied(f"The field {name!r}", of, {name, of}, stored, steps)


def _check_tied(
    what: str, picture: str, tied: set[str], stored: Fields, steps: Sequence[Step]
) -> None:
    # Maps of pixels can each be resized and cropped alike, as long as nothing is drawn.
    only_maps = all(stored[name].holds(*_PIXEL_MAPS) for name in tied & stored.keys() - {picture})
    for step in steps:
        for effect in effects([step]):
            may_part = effect.moves_pixels and (effect.draws or not only_maps)
            moved = tied & set(effect.reads) if may_part else set()
            together = effect.moves_pixels == "together" and moved == tied
            if moved and len(tied) > 1 and not together:
                raise ConfigError(
                    f"{what} was computed for {picture!r} as it is stored, and the {step} may flip "
                    f"or crop {sorted(moved)} apart from {sorted(tied - moved) or 'each other'}. "
                    "Move them together, masks with `JointAugment` and features with "
                    "`PickOrientation`, or do without it. If the step leaves pixels in place, "
                    "give its function the attribute keeps_geometry = True."
                )
            new_names = {new for old, new in _new_names(effect) if old in tied}
            tied = tied - {*effect.renames, *effect.renames.values()} | new_names
