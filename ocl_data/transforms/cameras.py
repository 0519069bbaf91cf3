"""A step that prepares each of an episode's cameras, whatever they are called."""

from collections.abc import Sequence
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.images import PrepareImage
from ocl_data.steps.fields import Fields
from ocl_data.transforms.functions import SimpleTransform
from ocl_data.types import names

_OVER_PICTURES = ("ids", "planes", "depth", "flow", "boxes")


class PrepareCameras(SimpleTransform):
    """`PrepareImage` on every field of the kind `image` that is read.

    A camera's frames in one sample get the same crop and flip. Each camera draws its own.
    Floats that are not from 0 to 1 need a `max_value`.

    Args:
        size: Height and width, or one number for both. Without a `crop` the whole picture is
            scaled to it, whatever its proportions. None keeps the size.
        cameras: The fields to take, in place of those of that kind.
        options: Those of `PrepareImage`.
    """

    effect = SimpleTransform.effect

    def __init__(
        self,
        size: geometry.Size | None = None,
        cameras: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        if size is not None and not options.get("crop"):
            size = geometry.pair(size)
        self.image, self._by_kind = PrepareImage(size, **options), cameras is None
        self.image.checks_floats = True
        super().__init__(dict.fromkeys(names(cameras or ()), self.image), batch_transform=False)

    def for_fields(self, fields: Fields) -> SimpleTransform:
        read = {name: info for name, info in fields.items() if info.read}
        cameras = [n for n, i in read.items() if i.holds("image")] if self._by_kind else self.fields
        image = self.image
        for name, info in read.items() if image.crop or image.crop_first or image.flip else ():
            if info.kind and info.holds(*_OVER_PICTURES) and info.kind.of in (None, *cameras):
                raise ConfigError(
                    f"A crop or a flip of the cameras would part them from {name!r} ({info.kind}). "
                    "Move them together with `JointAugment`, or do not read it: with "
                    "recipe=basic_episodes, list the fields that you need in `windows.others`."
                )
        step = SimpleTransform(dict.fromkeys(cameras, image), batch_transform=False)
        return step.for_fields(fields)
