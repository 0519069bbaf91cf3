"""Names a paper's protocol in a batch, unless the config has changed that paper's rules."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

from ocl_data.config.compose import compose, shipped
from ocl_data.preprocessing import AddFields
from ocl_data.preprocessing.geometry import pair

# Settings of which a paper has a second value.
_VARIANTS = {
    "videosaur_ytvis": "clips.short_side=518",  # With DINOv2.
    "slotcontrast_ytvis": "clips.short_side=320",  # As in its instructions.
}
_SQUARE_FRAMES = ("dinosaur_movi", "videosaur_movi", "slotcontrast_movi")
_SQUARE, _WHOLE = "cut to the central square", "whole"


def _settings(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    node = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    if not isinstance(node, Mapping):
        yield path, node
        return
    for name, value in node.items():
        if name == "size" and isinstance(value, int):
            value = "any side"  # The metric checks it. A pair would squeeze the masks.
        if name != "planes":  # The metric does not read them.
            yield from _settings(value, f"{path}.{name}" if path else str(name))


def _view(picture: Any, is_square: bool) -> str | None:
    """What a `PrepareImage` shows of a picture. None for any other function."""
    step = dict(_settings(picture))
    if not str(step.get("_target_")).endswith(".PrepareImage"):
        return None
    size, crop, first = step.get("size"), step.get("crop"), step.get("crop_first")
    if step.get("flip"):
        return "flipped at random"
    if crop not in (None, "center"):
        return "cropped at random"
    is_squeezed = isinstance(size, list) and len(size) == 2
    if first not in (None, "square"):
        height, width = pair(first)
        return f"cut to the central {height}x{width}"
    return _SQUARE if not is_square and (first or (crop and not is_squeezed)) else _WHOLE


@functools.cache
def _shipped(protocol: str, *overrides: str) -> tuple[dict[str, Any], str | None]:
    """A recipe's rules, and what its pictures show."""
    chain = compose("dataset=base", f"recipe={protocol}", *overrides).dataset.eval_transforms
    steps = (step for step in chain.values() if step and OmegaConf.select(step, "transform.rules"))
    naming: Any = next((step.transform for step in steps), {})
    view = _view(naming.get("picture"), protocol in _SQUARE_FRAMES)
    return dict(_settings(naming.get("rules", {}))), view


def name_protocol(
    values: Mapping[str, str], rules: Mapping[str, Any], picture: Any = None
) -> AddFields:
    """The function that adds the field `protocol`, which `ObjectDiscovery` checks.

    Args:
        values: The fields to add. `protocol` is the name of a recipe.
        rules: The configs of the evaluation steps that make the true masks, by any names. If
            they are not that recipe's, the name says so, and the metric refuses the batch.
        picture: The config of the function that makes the model's input. The same happens if it
            shows another part of the picture than the masks do.
    """
    name, used = values["protocol"], dict(_settings(rules))
    if name not in shipped("recipe"):
        return AddFields(values)
    papers, of_masks = _shipped(name)
    if used != papers and not (name in _VARIANTS and used == _shipped(name, _VARIANTS[name])[0]):
        changed = {key for key in (*used, *papers) if used.get(key, ...) != papers.get(key, ...)}
        return AddFields({**values, "protocol": f"{name} with other rules for {min(changed)}"})
    if (view := _view(picture, name in _SQUARE_FRAMES)) in (None, of_masks):
        return AddFields(values)
    if view == _WHOLE:
        view += " (as with a height and a width for `image_size`)"
    problem = f"with pictures that are {view}, and masks that are {of_masks}"
    return AddFields({**values, "protocol": f"{name} {problem}"})
