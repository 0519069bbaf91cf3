"""The two halves of `PrepareImage` and `NormalizeImage`: in a worker, and where the model is."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ocl_data.errors import DataError
from ocl_data.preprocessing import geometry
from ocl_data.shards.codecs.undecoded import JpegFile
from ocl_data.steps.deferred import Deferred, DeferredBatch, Job, Stacking
from ocl_data.steps.effect import Effect, effects_of
from ocl_data.types import Array

if TYPE_CHECKING:
    from ocl_data.preprocessing.images import NormalizeImage, PrepareImage

Shape = tuple[int, ...]
Window = tuple[slice, slice]


def _channels_first(shape: Sequence[int]) -> Shape:
    return (*shape[:-3], shape[-1], *shape[-3:-1])


class Cut(NamedTuple):
    """What `PrepareImage` does to one picture, in order, with its random numbers drawn."""

    flip_first: bool
    crops: tuple[Window, ...]
    target: tuple[int, int]
    interpolation: str
    antialias: bool
    kept: Window
    flip: bool

    @classmethod
    def drawn(cls, step: "PrepareImage", shape: tuple[int, int]) -> "Cut":
        """It must draw as `PrepareImage.__call__` does."""
        flip_first = step.flip_first and step.flip and torch.rand(1).item() < 0.5
        crops = []
        if step.crop_first is not None:
            crops.append(geometry.centred(shape, step.crop_first, step.offset))
            shape = _extent(crops[-1])
        target = shape
        if step.size is not None and step.crop == "random_resized":
            crops.append(step._random_box(shape))
            target = geometry.pair(step.size)
        elif step.size is not None:
            target = geometry.resized(shape, step.size, long_side=step.long_side)
        kept = step._kept(target) or (slice(0, target[0]), slice(0, target[1]))
        flip = not step.flip_first and step.flip and torch.rand(1).item() < 0.5
        return cls(flip_first, tuple(crops), target, step.interpolation, step.antialias, kept, flip)

    def of(self, planes: torch.Tensor) -> torch.Tensor:
        """uint8 C,H,W to whole grey levels H,W,C."""
        planes = planes.flip(-1) if self.flip_first else planes
        for rows, columns in self.crops:
            planes = planes[:, rows, columns]
        # With antialiasing, the usual path rounds and clamps between its two passes.
        for size in [(planes.shape[1], self.target[1])] * self.antialias + [self.target]:
            if planes.shape[1:] != size:
                resized = torch.nn.functional.interpolate(
                    planes[None].float(), size, mode=self.interpolation, antialias=self.antialias
                )
                planes = resized[0].add_(0.5).floor_().clamp_(0, 255)
        planes = planes[:, self.kept[0], self.kept[1]]
        return (planes.flip(-1) if self.flip else planes).permute(1, 2, 0)


def _extent(window: Window) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


class Normalizing(Job):
    """uint8 B,...,H,W,C, with each row's own statistics and its shape before any padding."""

    def __init__(self, functions: Sequence["NormalizeImage"], shapes: Sequence[Shape]) -> None:
        self.functions, self.shapes = functions, shapes

    def run(self, data: torch.Tensor, device: torch.device, keys: Sequence[str]) -> torch.Tensor:
        data, first = data.to(device), self.functions[0]
        if all(f is first for f in self.functions) and set(self.shapes) <= {tuple(data.shape[1:])}:
            return first(data)
        made = torch.zeros(_channels_first(data.shape), dtype=torch.float32, device=device)
        for row, (function, shape) in enumerate(zip(self.functions, self.shapes, strict=True)):
            inside = data[row][tuple(map(slice, shape))]
            made[row][tuple(map(slice, _channels_first(shape)))] = function(inside)
        return made


class Decoding(Job):
    """A batch's files one after another. A row without a cut holds its finished pixels."""

    on_host = True  # nvJPEG parses the files on the CPU.

    def __init__(self, sizes: list[int], cuts: list[Cut | None], then: Normalizing) -> None:
        self.sizes, self.cuts, self.then = sizes, cuts, then

    def run(self, data: torch.Tensor, device: torch.device, keys: Sequence[str]) -> torch.Tensor:
        parts, shapes = data.cpu().split(self.sizes), self.then.shapes
        files = {row: parts[row] for row, cut in enumerate(self.cuts) if cut}
        decoded = dict(zip(files, _decoded(files, device, keys), strict=True))
        pixels = torch.zeros((len(parts), *_largest(shapes)), dtype=torch.uint8, device=device)
        for row, (cut, shape) in enumerate(zip(self.cuts, shapes, strict=True)):
            ready = cut.of(decoded.pop(row)) if cut else parts[row].view(shape)
            pixels[row][tuple(map(slice, shape))].copy_(ready)
        return self.then.run(pixels, device, keys)


def _largest(shapes: Sequence[Shape]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def _decoded(
    files: dict[int, torch.Tensor], device: torch.device, keys: Sequence[str]
) -> list[torch.Tensor]:
    """uint8 3,H,W for each. A batch that the device refuses is decoded singly on the CPU."""
    from torchvision.io import ImageReadMode, decode_jpeg

    decoder = device if device.type == "cuda" else "cpu"
    try:
        found = decode_jpeg(list(files.values()), ImageReadMode.RGB, decoder) if files else []
    except RuntimeError:
        found = []
        for row, file in files.items():
            try:
                found.append(decode_jpeg(file, ImageReadMode.RGB))
            except RuntimeError as error:
                sample = repr(keys[row]) if keys else f"number {row} of the batch"
                raise DataError(
                    f"The JPEG of sample {sample} cannot be decoded: {error}. `ocl-data verify` "
                    "names all such files. on_error='skip' cannot leave one out once its batch "
                    "is made, so replace it or turn off `decode_on_device`."
                ) from None
    return [planes.to(device) for planes in found]


class Pixels(Deferred):
    """One sample's uint8 pixels or, with a `cut`, its file."""

    def __init__(
        self, data: Array, shape: Shape, function: "NormalizeImage", cut: Cut | None = None
    ) -> None:
        self.data, self.pixel_shape, self.function, self.cut = data, shape, function, cut
        self.shape = _channels_first(shape)

    def collated(self, values: Sequence["Pixels"], stacking: Stacking) -> DeferredBatch:
        shapes = [value.pixel_shape for value in values]
        job: Normalizing | Decoding = Normalizing([value.function for value in values], shapes)
        if not any(value.cut for value in values):
            data = stacking.stack([value.data for value in values])
        else:
            if len(set(map(len, shapes))) > 1 or (len(set(shapes)) > 1 and not stacking.pad):
                raise RuntimeError(
                    f"The arrays in {stacking.field!r} have unequal shapes "
                    f"{sorted(set(shapes))[:4]}. Resize them, or set use_autopadding."
                )
            assert isinstance(job, Normalizing)
            parts = [value.data.ravel() for value in values]
            data = stacking.stack([np.concatenate(parts)])[0]
            job = Decoding(list(map(len, parts)), [value.cut for value in values], job)
        return DeferredBatch(data, job, (len(values), *_channels_first(_largest(shapes))))


class WorkersHalf:
    """Stands in for a function: `prepare`, if there is one, and then `normalize`."""

    def __init__(
        self, normalize: "NormalizeImage", prepare: "PrepareImage | None", is_batch: bool
    ) -> None:
        self._normalize, self._whole, self._is_batch = normalize, prepare or normalize, is_batch
        self._prepare = copy.copy(prepare)
        if self._prepare:
            self._prepare.normalize = False

    def effect(self) -> list[Effect]:
        return effects_of(self._whole)

    def __call__(self, image: Any) -> Deferred:
        prepare, normalize = self._prepare, self._normalize
        if prepare and isinstance(image, JpegFile):
            cut = Cut.drawn(prepare, image.shape[:2])
            file = np.frombuffer(image.data, np.uint8)
            return Pixels(file, (*_extent(cut.kept), 3), normalize, cut)
        pixels = prepare(image) if prepare else image
        normalize._check(pixels)
        if not self._is_batch:
            return Pixels(np.asarray(pixels), tuple(pixels.shape), normalize)
        job = Normalizing([normalize], ())  # Any padding came first, and is normalised too.
        return DeferredBatch(torch.as_tensor(pixels), job, _channels_first(pixels.shape))
