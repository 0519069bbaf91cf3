"""Samples that display themselves in a notebook."""

from collections.abc import Mapping
from typing import Any


class Shown(dict[str, Any]):
    """A sample that a notebook displays as pictures. In all else it is a dict."""

    def _repr_html_(self) -> str:
        from ocl_data.preview.cards import card
        from ocl_data.preview.pages import card_html

        return card_html(card(self))


def show(sample: Mapping[str, Any]) -> Shown:
    """Display any sample in a notebook. Those that `open_shards` gives singly do so already."""
    return Shown(sample)
