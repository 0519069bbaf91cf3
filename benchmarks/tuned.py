"""What an expert would run in webdataset or litdata: `decode_jpeg`, and v2 transforms on uint8."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from benchmarks import peers
from benchmarks.peers import IMAGENET, Pipeline, decode_plainly

warnings.filterwarnings("ignore", "The given buffer is not writable")


def decode(name: str, data: bytes) -> Tensor:
    """(T,)C,H,W with the channels last in memory, which torch resizes fastest."""
    if name.endswith(".jpg"):
        image: Tensor = decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), "RGB")
        return image
    return torch.from_numpy(decode_plainly(name, data)).movedim(-1, -3)


def _chain(mean: Any, std: Any, *geometry: Any) -> Callable[[Tensor], Tensor]:
    """Scaling is folded into the normalisation, which works in place on whole planes."""
    steps, scaled = v2.Compose(geometry), ([255 * x for x in some] for some in (mean, std))
    normalise = v2.Normalize(*scaled, inplace=True)
    return lambda image: normalise(steps(image).contiguous().float())


def dinosaur_chain(*geometry: Any) -> Callable[[Tensor], Tensor]:
    resize = v2.Resize(224, v2.InterpolationMode.BICUBIC, antialias=False)
    return _chain(*IMAGENET, resize, *geometry)


def coco_training() -> Pipeline:
    chain = dinosaur_chain(v2.CenterCrop(224), v2.RandomHorizontalFlip())
    return peers.images("image.jpg", chain, decode)


def movi_frames() -> Pipeline:
    return peers.movi_frames(dinosaur_chain(), decode)


def clevr6() -> Pipeline:
    chain = _chain([0.5] * 3, [0.5] * 3, v2.CenterCrop(192), v2.Resize(128, antialias=False))
    return peers.clevr6(chain, decode)


def coco_evaluation() -> Pipeline:
    nearest = v2.Resize(224, v2.InterpolationMode.NEAREST_EXACT)
    masks, chain = v2.Compose([nearest, v2.CenterCrop(224)]), dinosaur_chain(v2.CenterCrop(224))
    return peers.coco_evaluation(
        lambda data: chain(decode(".jpg", data)), lambda planes: masks(torch.from_numpy(planes))
    )


def spot_evaluation() -> Pipeline:
    chain = _chain(*IMAGENET, v2.Resize(224), v2.CenterCrop(224))
    return peers.spot_evaluation(lambda data: chain(decode(".jpg", data)))
