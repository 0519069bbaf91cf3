"""Names a paper's protocol in a batch, unless the config has changed that paper's mask rules."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

from ocl_data.config.compose import compose, shipped
from ocl_data.preprocessing import AddFields

# Settings of which a paper has a second value.
_VARIANTS = {
    "videosaur_ytvis": "clips.short_side=518",  # With DINOv2.
    "slotcontrast_ytvis": "clips.short_side=320",  # As in its instructions.
}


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


@functools.cache
def _shipped(protocol: str, *overrides: str) -> dict[str, Any]:
    chain = compose("dataset=base", f"recipe={protocol}", *overrides).dataset.eval_transforms
    found = (OmegaConf.select(step, "transform.rules") for step in chain.values() if step)
    return dict(_settings(next(filter(None, found), {})))


def name_protocol(values: Mapping[str, str], rules: Mapping[str, Any]) -> AddFields:
    """The function that adds the field `protocol`, which `ObjectDiscovery` checks.

    Args:
        values: The fields to add. `protocol` is the name of a recipe.
        rules: The configs of the evaluation steps that make the true masks, by any names. If
            they are not that recipe's, the name says so, and the metric refuses the batch.
    """
    name, used = values["protocol"], dict(_settings(rules))
    if name not in shipped("recipe"):
        return AddFields(values)
    papers = _shipped(name)
    if used == papers or (name in _VARIANTS and used == _shipped(name, _VARIANTS[name])):
        return AddFields(values)
    changed = {key for key in (*used, *papers) if used.get(key, ...) != papers.get(key, ...)}
    return AddFields({**values, "protocol": f"{name} with other rules for {min(changed)}"})
