"""What can be told about steps without running them."""

from collections.abc import Iterable, Mapping

from ocl_data import preprocessing, transforms
from ocl_data.loading.chain import Step
from ocl_data.preprocessing.fields import RenameFields
from ocl_data.preprocessing.images import NormalizeImage, PrepareImage
from ocl_data.preprocessing.masks import PrepareMask
from ocl_data.transforms.base import Transform, behaves_as
from ocl_data.transforms.basic import Filter, Map, SimpleTransform
from ocl_data.transforms.bucketing import Bucket
from ocl_data.transforms.combining import ConcatSequences, Mixup
from ocl_data.transforms.counting import Repeat, Skip, Take
from ocl_data.types import names


def renames(transform: Transform) -> Mapping[str, str] | None:
    if behaves_as(transform, Map):
        function = getattr(transform, "transform", None)
        return function.mapping if type(function) is RenameFields else None
    return None


def may_draw(transform: Transform) -> bool:
    """False for the few steps that are known to use no random generator, and need no seeding."""
    if type(transform) is SimpleTransform:
        return not all(map(_is_fixed, transform.transforms.values()))
    return not (type(transform) is Map and _is_fixed(transform.transform))


def _is_fixed(function: object) -> bool:
    if type(function) is PrepareImage:
        return not function.flip and function.crop in (None, "center")
    return type(function) in (RenameFields, NormalizeImage, PrepareMask)


# Ours that draw nothing, or only from the context's seed. Whatever is not listed may draw.
_STEPS_WITHOUT_GLOBAL_DRAWS = {
    *(Bucket, ConcatSequences, Mixup, Repeat, Skip, Take, transforms.Balance, transforms.Shuffle),
    *(transforms.DuplicateFields, transforms.SpatialSlidingWindow, transforms.Unbatch),
    *(transforms.PickOrientation, transforms.SampleConsecutive, transforms.SampleSlices),
    *(transforms.SplitConsecutive, transforms.VideoDecoder),
}
_MODULES_WITHOUT_DRAWS = {
    f"ocl_data.preprocessing.{name}"
    for name in ("audio", "boxes", "fields", "images", "labels", "masks", "video")
}
_THEIR_RANDOM_CLASSES = PrepareImage, preprocessing.RandomSample, preprocessing.SpeedPerturb


def _never_draws(function: object) -> bool:
    kind = type(function)
    return _is_fixed(function) or (
        kind.__module__ in _MODULES_WITHOUT_DRAWS and kind not in _THEIR_RANDOM_CLASSES
    )


def use_global_generators(steps: Iterable[Step]) -> bool:
    """Whether any of the steps might. A user's own function always might."""

    def might(transform: Transform) -> bool:
        if type(transform) is SimpleTransform:
            return not all(map(_never_draws, transform.transforms.values()))
        if type(transform) is Map:
            return not _never_draws(transform.transform)
        if type(transform) is Filter:
            return not _never_draws(transform.predicate)
        return type(transform) not in _STEPS_WITHOUT_GLOBAL_DRAWS

    return any(might(step.transform) for step in steps)


def runs_users_code(transform: Transform) -> bool:
    """Whether it might, for each sample, call a function that is not of this package."""
    functions: list[object] = [transform]
    if isinstance(transform, SimpleTransform):
        functions += transform.transforms.values()
    elif isinstance(transform, Map):
        functions.append(transform.transform)
    return not all(type(function).__module__.startswith("ocl_data.") for function in functions)


def declared_fields(steps: Iterable[Step]) -> list[str]:
    """The stored fields that steps ask for. What a rename overwrites need not be read."""
    declared: dict[str, None] = {}
    replaced: set[str] = set()
    for _, transform in steps:
        wanted = (*names(transform.fields), *getattr(transform, "mirror", ()))
        declared |= dict.fromkeys(name for name in wanted if name not in replaced)
        mapping = renames(transform) or {}
        replaced |= set(mapping.values()) - set(mapping)
    return list(declared)


def needed_fields(steps: Iterable[Step]) -> list[str]:
    """Fields that must be stored: a step fails without them, and no earlier one can make them."""
    needed: list[str] = []
    made: set[str] = set()
    for _, transform in steps:
        keeps_fields = type(transform) in (SimpleTransform, Filter, Bucket, Take, Skip, Repeat)
        if keeps_fields or type(transform) in (Mixup, ConcatSequences):
            needed += [f for f in transform.fields if f not in (*made, "batch_size")]
        if (mapping := renames(transform)) is not None:
            made |= set(mapping.values())
        elif not keeps_fields:
            break
    return needed
