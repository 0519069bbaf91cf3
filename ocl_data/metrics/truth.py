"""Takes the true masks out of a batch, and checks that they fit a protocol and the slot masks."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.metrics.protocols import Protocol

_LOGITS = (
    "The slot masks have values outside 0 to 1. The papers enlarge masks after the softmax, and "
    "enlarged logits give other scores."
)


class Truth(NamedTuple):
    """An image is a video of one frame here, so masks are B,T,H,W."""

    ids: dict[str, Tensor]  # By field.
    ignore: Tensor | None
    scored: Tensor  # B,T: false for padding, and for frames without labels.


def field_of(protocol: Protocol, score: str) -> str:
    return protocol.classes if score.endswith("mbo_class") else protocol.instances


def _check_recipe(protocol: Protocol, batch: Mapping[str, Any]) -> None:
    named = batch.get("protocol", [None])
    for other in {*([named] if isinstance(named, str) else named)} - {protocol.recipe}:
        source = f"from recipe={other}" if other else "from another recipe, or from training"
        raise ConfigError(
            f"The protocol needs evaluation batches of recipe={protocol.recipe}, but this one is "
            f"{source}, so its score would not be the paper's. Use that recipe. For masks of "
            f"your own, use `dataclasses.replace(PROTOCOLS[{protocol.recipe!r}], recipe=None)`."
        )


def _mask(protocol: Protocol, batch: Mapping[str, Any], field: str) -> Tensor:
    if field not in batch:
        raise MissingFieldError(
            f"The protocol reads {field!r}, but the batch has only {sorted(batch)}. Load that "
            "field, or name another in the protocol."
        )
    mask, axes = torch.as_tensor(batch[field]), "B,T,H,W" if protocol.video else "B,H,W"
    if mask.ndim != len(axes.split(",")):
        raise ConfigError(
            f"{field!r} is {tuple(mask.shape)}, and must be {axes}. `planes_to_ids` turns a plane "
            "per object into ids, and a protocol for clips needs `video=True`."
        )
    if protocol.size and mask.shape[-2:] != (protocol.size, protocol.size):
        raise ConfigError(
            f"The protocol scores masks of {protocol.size}x{protocol.size}, but {field!r} is "
            f"{tuple(mask.shape)}. Leave `dataset.mask_size` as it is, or make a protocol of your "
            "own with `dataclasses.replace(protocol, size=None)`."
        )
    return mask


def _check_slots(slots: Tensor, mask: Tensor) -> None:
    lead, (height, width) = mask.shape[:-2], mask.shape[-2:]
    wanted = f"{'B,T' if len(lead) > 1 else 'B'},K,h,w, here ({', '.join(map(str, lead))}, K, h, w)"
    if slots.ndim != mask.ndim + 1 or slots.shape[:-3] != lead or 0 in slots.shape[-3:]:
        advice = "Give a mask for each slot, and unflatten patches into rows and columns."
    elif abs(slots.shape[-2] * width - slots.shape[-1] * height) >= max(height, width) or (
        height == width and slots.shape[-2] != slots.shape[-1]
    ):
        advice = f"h,w must have the proportions of {height}x{width}, and K comes before them."
    elif slots.shape[-3] == 1 and (slots >= 2).any():
        advice = "These look like ids. Give a mask for each slot, from before the argmax."
    else:
        return
    raise ConfigError(f"The slot masks are {tuple(slots.shape)}, and must be {wanted}. {advice}")


def _flags(batch: Mapping[str, Any], field: str, shape: torch.Size) -> Tensor:
    flags = torch.as_tensor(batch[field]).cpu().bool()
    if flags.shape not in (shape, shape[:1]):
        raise ConfigError(f"{field!r} is {tuple(flags.shape)}, and must be B, or B,T for video.")
    return flags if flags.ndim == 2 else flags[:, None]


def truth_of(protocol: Protocol, slots: Tensor, batch: Mapping[str, Any]) -> Truth:
    """On the device of the slot masks."""
    if not (isinstance(slots, Tensor) and isinstance(batch, Mapping)):
        raise ConfigError(
            "Give the slot masks as a tensor, and then the whole batch. These are "
            f"{type(slots).__name__} and {type(batch).__name__}."
        )
    if protocol.recipe:
        _check_recipe(protocol, batch)
    fields = [field_of(protocol, score) for score in protocol.scores]
    masks = {
        name: _mask(protocol, batch, name) for name in filter(None, [*fields, protocol.ignore])
    }
    if len({mask.shape for mask in masks.values()}) > 1:
        shapes = {name: tuple(mask.shape) for name, mask in masks.items()}
        raise ConfigError(f"The true masks must have one shape, but they are {shapes}.")
    _check_slots(slots, masks[fields[0]])
    if slots.is_floating_point() and slots.numel() and (slots - 0.5).abs().max() > 0.51:
        warnings.warn(_LOGITS, stacklevel=4)
    masks = {n: (m if protocol.video else m[:, None]).to(slots.device) for n, m in masks.items()}
    scored = torch.ones(masks[fields[0]].shape[:2], dtype=torch.bool)
    if "labelled" in batch:
        scored &= _flags(batch, "labelled", scored.shape)
    if "padding" in batch:
        scored &= ~_flags(batch, "padding", scored.shape)
    ignore = masks[protocol.ignore].bool() if protocol.ignore else None
    return Truth({name: masks[name] for name in fields}, ignore, scored)
