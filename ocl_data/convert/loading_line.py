"""The overrides that load a user's converted files. They are advice, and decide nothing."""

import re
from collections.abc import Collection, Mapping

from ocl_data.shards.manifest import Manifest
from ocl_data.storage import urls

_ROLES = "train", "val", "test"
_MASKS_IN_EVALUATION = "basic_ids", "basic_id_map", "basic_coco", "basic_video_planes"
_OF_EPISODES = "convert episodes", "convert lerobot", "convert rlds"


def _override(name: str, value: str) -> str:
    """Hydra takes other signs only in quotes."""
    if re.fullmatch(r"[\w./:-]+", value, re.ASCII):
        return f"{name}={value}"
    escaped = value.replace("${", r"\${").replace('"', r"\"")
    return f'{name}="{escaped}"'


def _may_have_large_ids(split: Manifest, field: str) -> bool:
    """Too large for a plane each, as Cityscapes' instances are."""
    is_8_bit = split.base.fields.get(field, {}).get("dtype") in ("uint8", "bool")
    return not is_8_bit and split.kinds[field].void != 255


def _roles(names: Collection[str]) -> dict[str, str]:
    """The split for each role: of `train` and `train_extra`, the shorter."""
    found: dict[str, str] = {}
    for name in sorted(names, key=len):
        if role := next((role for role in _ROLES if name.lower().startswith(role)), None):
            found.setdefault(role, name)
    if found.get("train", "").lower().startswith("trainval"):
        found.pop("val", None)  # It is part of that.
    return {role: found[role] for role in _ROLES if role in found}


def _recipe(split: Manifest) -> tuple[str, list[str]]:
    """The basic recipe that suits a split's kinds, and the fields to pick where it has several."""
    if split.source.get("command") in _OF_EPISODES:
        return "basic_episodes", []
    stacks = (f for f, entry in split.base.fields.items() if len(entry.get("shape") or ()) > 3)
    pictures = {field for field, kind in split.kinds.items() if kind.name == "image"}
    videos = {*split.base.frame_fields, *pictures.intersection(stacks)}
    is_video = any(kind.name == "image" and f in videos for f, kind in split.kinds.items())
    alike = {f: kind for f, kind in sorted(split.kinds.items()) if (f in videos) == is_video}
    images, ids, planes = (
        [field for field, kind in alike.items() if kind.name == name]
        for name in ("image", "ids", "planes")
    )
    if not images:
        return "", []
    picks = [_override("pick.image", images[0])] if len(images) > 1 else []
    if ids:
        mask = min(ids, key=lambda field: _may_have_large_ids(split, field))
        picks += [_override("pick.mask", mask)] if len(ids) > 1 else []
        if is_video:
            return "basic_video", picks
        return "basic_id_map" if _may_have_large_ids(split, mask) else "basic_ids", picks
    if is_video:
        has_planes = any(kind.name == "planes" for kind in split.kinds.values())
        return "basic_video_planes" if has_planes else "basic_video", picks
    return "basic_coco" if "instance_mask" in planes else "basic_image", picks


def overrides(out: str, splits: Mapping[str, Manifest]) -> list[str]:
    """For the splits in `out`, by name. Empty if no shipped recipe fits them."""
    recipe, picks = _recipe(max(splits.values(), key=lambda split: len(split.kinds)))
    if not recipe:
        return []
    out = urls.redact(out)
    if splits.keys() == {""} and recipe in _MASKS_IN_EVALUATION:
        places = [_override("dataset.val_shards", out)]
    elif splits.keys() <= {"", *_ROLES}:
        places = [_override("dataset.path", out)]
    else:
        roles = (_roles(splits) or {"train": next(iter(splits))}).items()
        places = [_override(f"dataset.{r}_shards", urls.join(out, name)) for r, name in roles]
    return ["dataset=folder", *places, f"recipe={recipe}", *picks]
