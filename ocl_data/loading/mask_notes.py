"""What an evaluation batch says of its masks, where a metric could not tell it from the values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ocl_data.loading.chain import effects
from ocl_data.loading.collate import Collation
from ocl_data.loading.pipeline import Pipeline
from ocl_data.steps.fields import FieldInfo
from ocl_data.types import Sample

KINDS, SHAPES = "__kinds__", "__shapes__"


def _needs_its_kind(info: FieldInfo) -> bool:
    """A step that declares nothing may have dropped the background, so its planes get none."""
    if info.kind is None:
        return False
    return info.kind.void is not None or (info.holds("planes") and not info.assumed)


def _may_be_mask(value: Any, info: FieldInfo) -> bool:
    if not isinstance(value, np.ndarray | torch.Tensor) or value.ndim < 2:
        return False
    if info.kind is not None and info.kind.name != "array":
        return info.holds("ids", "planes")
    return not (
        value.dtype.kind == "f" if isinstance(value, np.ndarray) else value.is_floating_point()
    )


def _is_padded(shapes: list[list[int]], info: FieldInfo) -> bool:
    """In its pixels or its frames. An added plane is empty, and changes no score."""
    shapes = [shape[:-1] if len(shape) > 2 and shape[-1] == 1 else shape for shape in shapes]
    if len({tuple(shape[-2:]) for shape in shapes if all(shape)}) > 1:
        return True
    has_frames = max(map(len, shapes)) > (3 if info.holds("planes") else 2)
    return has_frames and len({shape[0] for shape in shapes}) > 1


def _unpadded_shapes(samples: Sequence[Sample], pipeline: Pipeline) -> dict[str, list[list[int]]]:
    """By the names that the fields have behind the batch's steps."""
    found = {}
    for name, value in {n: v for sample in samples for n, v in sample.items()}.items():
        if _may_be_mask(value, info := pipeline.sample_fields.get(name, FieldInfo())):
            shapes = [list(getattr(sample.get(name), "shape", [0])) for sample in samples]
            if _is_padded(shapes, info):
                found[name] = shapes
    for effect in effects((*pipeline.batch_steps, *pipeline.options.device_steps)) if found else ():
        found = {effect.renames.get(name, name): shapes for name, shapes in found.items()}
        found |= {new: found[old] for old, new in effect.copies.items() if old in found}
    return found


def _lacks_crowds(pipeline: Pipeline) -> bool:
    """Whether `instance_mask` still has COCO's planes, and those of the split without crowds."""
    is_planes = pipeline.batch_fields.get("instance_mask", FieldInfo()).holds("planes")
    return is_planes and any("val_nocrowd" in one.source.split_names() for one in pipeline.inputs)


def add_mask_notes(
    batch: Any, samples: Sequence[Sample], pipeline: Pipeline, collation: Collation
) -> None:
    """Adds the kinds of planes and of ids with a void, and the shapes of masks that were padded.

    A protocol that scores every stored plane counts crowds, so its name says if they were removed.
    """
    if pipeline.options.training or not isinstance(batch, dict):
        return
    if isinstance(batch.get("protocol"), list) and _lacks_crowds(pipeline):
        batch["protocol"] = [f"{name} on a split without crowds" for name in batch["protocol"]]
    fields = collation.marked(pipeline.batch_fields)
    if kinds := {name: str(info.kind) for name, info in fields.items() if _needs_its_kind(info)}:
        batch[KINDS] = kinds
    if collation.pad and (shapes := _unpadded_shapes(samples, pipeline)):
        batch[SHAPES] = shapes
