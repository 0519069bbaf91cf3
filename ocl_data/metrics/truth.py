"""Takes the true masks out of a batch, and checks that they fit a protocol and the slot masks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.metrics.counts import integer_ids
from ocl_data.metrics.masks import as_tensor, planes_to_ids, value_range
from ocl_data.metrics.protocols import Protocol
from ocl_data.types import Kind

_ROUNDING = 0.01  # By how much a softmax in half precision may leave 0 to 1.


def _without(ids: Tensor, void: int, ignore: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The ids with 0 for void, and `ignore` with those pixels. NumPy is faster than torch."""
    values: Any = ids.numpy() if ids.is_cpu else ids
    is_void = values == void
    if ids.is_cpu and not is_void.any():
        return ids, ignore
    found = torch.as_tensor(is_void)
    return torch.as_tensor(values * ~is_void), found if ignore is None else found | ignore


class TrueMask(NamedTuple):
    """One field, with the frames of all samples in a row. An image is a video of one frame."""

    name: str
    frames: Tensor  # N,H,W, or N,K,H,W for planes.
    kind: Kind
    voids: set[int]

    def ids(self, some: slice, ignore: Tensor | None, to: torch.device) -> tuple[Tensor, Any]:
        """The ids of some frames, and `ignore` with their void and overlapping pixels added."""
        frames = self.frames[some].to(to)
        if self.kind.name == "planes":
            ids, overlap = planes_to_ids(frames, self.kind.background)
            return ids, overlap if ignore is None else overlap | ignore
        ids = integer_ids(frames, repr(self.name))
        for number in self.voids:
            if ids.dtype != torch.uint8 or 0 <= number <= 255:  # In uint8, -1 would match 255.
                ids, ignore = _without(ids, number, ignore)
        return ids, ignore


class Truth(NamedTuple):
    masks: list[TrueMask]
    ignore: Tensor | None  # N,H,W.
    size: tuple[int, ...]  # H,W.
    scored: Tensor  # B,T: false for padding, and for frames without labels.
    is_sample: Tensor  # B: false for a row that only fills the batch.


def _check_recipe(protocol: Protocol, batch: Mapping[str, Any]) -> None:
    named = batch.get("protocol", [None])
    others = {*([named] if isinstance(named, str) else named)} - {protocol.recipe}
    if others:
        other = others.pop()
        source = f"from recipe={other}" if other else "from another recipe, or from training"
        raise ConfigError(
            f"The protocol needs evaluation batches of recipe={protocol.recipe}, but this one is "
            f"{source}, so its score would not be the paper's. Use that recipe as it is. For masks "
            f"of your own, use `dataclasses.replace(PROTOCOLS[{protocol.recipe!r}], recipe=None)`."
        )


def _kind(protocol: Protocol, batch: Mapping[str, Any], field: str) -> Kind:
    usual = protocol.kind if protocol.kind and field != protocol.ignore else "array"
    kind = Kind.parse(batch.get("__kinds__", {}).get(field, usual))
    if kind.name == "planes" and batch[field].ndim == 3 + protocol.video:
        return Kind("ids")  # The caller has replaced the planes, as by `planes_to_ids`.
    return kind


def _check_planes(protocol: Protocol, batch: Mapping[str, Any], mask: TrueMask) -> None:
    """Plane 0 must be what the protocol takes it for."""
    if not protocol.kind or mask.kind.name != "planes":
        return
    if protocol.recipe and mask.kind != Kind.parse(protocol.kind):
        raise ConfigError(
            f"{protocol.recipe} scores masks of the kind {protocol.kind}, but {mask.name!r} is "
            f"{mask.kind}. Use dataset={protocol.dataset}, or a protocol of your own."
        )
    if mask.kind.background and mask.name not in batch.get("__kinds__", {}):
        covered = (planes.any(0) for planes in mask.frames)
        if any(pixels.any() and not pixels.all() for pixels in covered):
            raise ConfigError(
                f"The protocol takes plane 0 of {mask.name!r} for the background, but some pixels "
                "lie in no plane. Keep the background's plane, or use a protocol of your own."
            )


def _unpadded_shapes(batch: Mapping[str, Any], field: str) -> list[tuple[int, ...]]:
    """Each sample's own shape, if the batch has padded the field."""
    return [tuple(map(int, shape)) for shape in batch.get("__shapes__", {}).get(field, ())]


def _mask(protocol: Protocol, batch: Mapping[str, Any], field: str) -> Tensor:
    """B,(T,)H,W or, for planes, B,(T,)K,H,W."""
    if field not in batch:
        raise MissingFieldError(
            f"The protocol reads {field!r}, but the batch has only {sorted(batch)}. Load that "
            "field, or name another in the protocol."
        )
    mask, kind = as_tensor(batch[field]), _kind(protocol, batch, field)
    if kind.name not in ("ids", "planes", "array"):
        raise ConfigError(f"{field!r} is of the kind {kind}. Name a field of ids or planes.")
    shapes, axes = _unpadded_shapes(batch, field), ["B", "T"] if protocol.video else ["B"]
    axes += ["K", "H", "W"] if kind.name == "planes" else ["H", "W"]
    if mask.ndim == len(axes) + 1 and mask.shape[-1] == 1:  # As masks are stored.
        mask, shapes = mask[..., 0], [shape[:-1] for shape in shapes]
    elif mask.ndim == len(axes) + 1 and kind.name == "ids":
        mask = mask.squeeze(-3)  # An axis of channels.
    if mask.ndim != len(axes):
        raise ConfigError(
            f"{field!r} is {tuple(mask.shape)}, and must be {','.join(axes)}. A protocol for clips "
            "needs `video=True`. For a plane per object, declare the field's kind as `planes`, or "
            "as `planes:background` if plane 0 is the background, or make ids with "
            "`planes_to_ids(planes, background=...)`."
        )
    # A sample without the field has an empty array in its place, which is a mask without objects.
    if sizes := {shape[-2:] for shape in shapes if all(shape)} - {tuple(mask.shape[-2:])}:
        raise ConfigError(
            f"The masks in {field!r} have unequal sizes, so the batch has padded {min(sizes)} to "
            f"{tuple(mask.shape[-2:])}, and the padding would count as background. Resize the "
            "masks, or set `eval_batch_size` to 1."
        )
    if protocol.size and mask.shape[-2:] != (protocol.size, protocol.size):
        raise ConfigError(
            f"The protocol scores masks of {protocol.size}x{protocol.size}, but {field!r} is "
            f"{tuple(mask.shape)}. Set `dataset.mask_size={protocol.size}`, or make a protocol of "
            "your own with `dataclasses.replace(protocol, size=None)`."
        )
    return mask


def _has_proportions(slots: Tensor, size: tuple[int, ...]) -> bool:
    (rows, columns), (height, width) = slots.shape[-2:], size
    if height == width:
        return rows == columns
    return abs(rows * width - columns * height) < max(height, width)


def _check_slots(slots: Tensor, shape: tuple[int, ...], pixels: Any) -> None:
    """`pixels` is the batch's field of `Protocol.pixels`, or None."""
    sizes = [shape[-2:]] if pixels is None else [shape[-2:], tuple(pixels.shape[-2:])]
    lead, (height, width) = shape[:-2], shape[-2:]
    wanted = f"{'B,T' if len(lead) > 1 else 'B'},K,h,w, here ({', '.join(map(str, lead))}, K, h, w)"
    if slots.ndim != len(shape) + 1 or slots.shape[:-3] != lead or 0 in slots.shape[-3:]:
        advice = "Give a mask for each slot, and unflatten patches into rows and columns."
    elif not any(_has_proportions(slots, size) for size in sizes):
        advice = f"h,w must have the proportions of {height}x{width}, and K comes before them."
    elif slots.shape[-3] == 1 and (slots >= 2).any():
        advice = "These look like ids. Give a mask for each slot, from before the argmax."
    else:
        return
    raise ConfigError(f"The slot masks are {tuple(slots.shape)}, and must be {wanted}. {advice}")


def _check_values(protocol: Protocol, slots: Tensor, size: tuple[int, ...]) -> None:
    """Logits have the best slot of their softmax, unless they are interpolated first."""
    if not slots.is_floating_point():
        return
    lowest, highest = value_range(slots)
    is_interpolated = protocol.upsample == "bilinear" and slots.shape[-2:] != size
    if is_interpolated and (lowest < -_ROUNDING or highest > 1 + _ROUNDING):
        raise ConfigError(
            f"The slot masks run from {lowest:.3g} to {highest:.3g}, and must lie within 0 to 1. "
            "They are enlarged after the softmax, and enlarged logits would give other scores. "
            "Give `logits.softmax(-3)`."
        )


def _flags(batch: Mapping[str, Any], field: str, shape: torch.Size) -> Tensor:
    flags = torch.as_tensor(batch[field]).cpu().bool()
    if flags.shape not in (shape, shape[:1]):
        raise ConfigError(f"{field!r} is {tuple(flags.shape)}, and must be B, or B,T for video.")
    return flags if flags.ndim == 2 else flags[:, None]


def _scored(
    protocol: Protocol, batch: Mapping[str, Any], fields: list[str], lead: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """`Truth.scored` and `Truth.is_sample`."""
    scored = torch.ones(lead if protocol.video else (*lead, 1), dtype=torch.bool)
    if "padding" in batch:
        scored &= ~_flags(batch, "padding", scored.shape)
    is_sample = scored.any(1)
    if "labelled" in batch:
        scored &= _flags(batch, "labelled", scored.shape)
    for field in fields if protocol.video else ():
        for row, shape in enumerate(_unpadded_shapes(batch, field)):
            scored[row, shape[0] :] = False
    return scored, is_sample


def truth_of(protocol: Protocol, slots: Tensor, batch: Mapping[str, Any]) -> Truth:
    if not (isinstance(slots, Tensor) and isinstance(batch, Mapping)):
        raise ConfigError(
            "Give the slot masks as a tensor, and then the whole batch. These are "
            f"{type(slots).__name__} and {type(batch).__name__}."
        )
    if protocol.recipe:
        _check_recipe(protocol, batch)
    fields = list(dict.fromkeys(map(protocol.field_of, protocol.scores)))
    masks = {
        name: _mask(protocol, batch, name) for name in filter(None, [*fields, protocol.ignore])
    }
    lead = 2 if protocol.video else 1
    shapes = {name: (*mask.shape[:lead], *mask.shape[-2:]) for name, mask in masks.items()}
    if len(set(shapes.values())) > 1:
        raise ConfigError(f"The true masks must have one shape, but they are {shapes}.")
    shape = shapes[fields[0]]
    _check_slots(slots, shape, batch.get(protocol.pixels) if protocol.pixels else None)
    _check_values(protocol, slots, shape[-2:])
    frames = {name: mask.flatten(0, lead - 1) for name, mask in masks.items()}
    found = []
    for name in fields:
        kind = _kind(protocol, batch, name)
        declared = None if protocol.recipe else kind.void  # A paper has its own rule for void.
        voids = {void for void in (protocol.void, declared) if void is not None}
        found.append(TrueMask(name, frames[name], kind, voids))
        _check_planes(protocol, batch, found[-1])
    ignore = frames[protocol.ignore] if protocol.ignore else None
    if ignore is not None and ignore.ndim == 4:  # Declared as planes.
        ignore = ignore.any(1)
    return Truth(found, ignore, shape[-2:], *_scored(protocol, batch, fields, shape[:lead]))
