"""Features of a frozen vision model, to be stored once instead of computed in every epoch."""

import functools
from typing import Any

import torch

from ocl_data.errors import import_extra
from ocl_data.preprocessing.images import NormalizeImage
from ocl_data.types import Sample

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@functools.lru_cache(maxsize=1)
def _model(name: str, device: torch.device) -> Any:
    return import_extra("transformers", "dino").AutoModel.from_pretrained(name).to(device).eval()


class DinoFeatures:
    """Adds float16 patch features B,2,N,D of a batch's uint8 B,H,W,3 images: as is, and mirrored.

    A transformer's features of a mirrored image are not the mirrored features, hence both.

    Args:
        key: The images.
        target_key: Where the features go.
        model: A DINO or DINOv2 model on the Hugging Face hub, or its folder.
    """

    def __init__(
        self, key: str = "image", target_key: str = "features", model: str = "facebook/dinov2-small"
    ) -> None:
        self.key, self.target_key, self.model = key, target_key, model

    @torch.no_grad()
    def __call__(self, batch: Sample) -> Sample:
        images = NormalizeImage(*_IMAGENET)(batch[self.key])
        model = _model(self.model, images.device)
        rows, columns = (side // model.config.patch_size for side in images.shape[-2:])
        patches = rows * columns
        views = [model(view).last_hidden_state[:, -patches:] for view in (images, images.flip(-1))]
        return batch | {self.target_key: torch.stack(views, dim=1).half()}
