"""Features of a frozen vision model, to be stored once instead of computed in every epoch."""

import functools
from pathlib import Path
from typing import Any

import torch
import xxhash

from ocl_data.errors import NotFoundError, import_extra
from ocl_data.preprocessing.images import NormalizeImage
from ocl_data.shards.write.writer import file_checksum
from ocl_data.types import Array, Sample

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_FRAMES_AT_ONCE = 16
_MODEL_FILES = ".json", ".safetensors", ".bin"


@functools.lru_cache(maxsize=1)
def _model(name: str, revision: str, device: torch.device) -> Any:
    """For a folder, the revision only keeps a model with earlier weights from being reused."""
    pinned = {} if Path(name).is_dir() else {"revision": revision}
    model = import_extra("transformers", "dino").AutoModel.from_pretrained(name, **pinned)
    return model.to(device).eval()


class DinoFeatures:
    """Adds float16 patch features B,2,N,D of a batch's uint8 B,H,W,3 images: as is, and mirrored.

    A transformer's features of a mirrored image are not the mirrored features, hence both.
    Videos B,T,H,W,3 give B,T,2,N,D on the CPU, and the model sees 16 of their frames at a time.

    Args:
        key: The images or videos.
        target_key: Where the features go.
        model: A DINO or DINOv2 model on the Hugging Face hub, or its folder.
        revision: A branch, tag or commit of a model on the hub. By default, the newest.
    """

    def __init__(
        self,
        key: str = "image",
        target_key: str = "features",
        model: str = "facebook/dinov2-small",
        revision: str | None = None,
    ) -> None:
        self.key, self.target_key, self.model, self.revision = key, target_key, model, revision

    def current_revision(self) -> str:
        """The model's commit on the hub, or a digest of the weights and settings in its folder."""
        if (folder := Path(self.model)).is_dir():
            files = sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES)
            sums = [(path.name, file_checksum(path)) for path in files]
            return xxhash.xxh3_128_hexdigest(ascii(sums).encode())
        cached_file = import_extra("transformers.utils", "dino").cached_file
        try:
            config = cached_file(self.model, "config.json", revision=self.revision)
        except OSError as error:
            raise NotFoundError(f"Cannot load the model {self.model!r}: {error}") from error
        return Path(config).parent.name  # The cache has a folder for each commit.

    @functools.cached_property
    def _revision(self) -> str:
        return self.revision or self.current_revision()

    @torch.no_grad()
    def __call__(self, batch: Sample) -> Sample:
        pixels = batch[self.key]
        features = self._of_videos(pixels) if pixels.ndim == 5 else self._of_images(pixels)
        return batch | {self.target_key: features}

    def _of_videos(self, videos: Array | torch.Tensor) -> torch.Tensor:
        frames, features = videos.reshape(-1, *videos.shape[2:]), torch.empty(0)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            some = self._of_images(frames[start : start + _FRAMES_AT_ONCE])
            if not start:
                features = torch.empty((len(frames), *some.shape[1:]), dtype=some.dtype)
            features[start : start + len(some)] = some
        return features.view(*videos.shape[:2], *features.shape[1:])

    def _of_images(self, pixels: Array | torch.Tensor) -> torch.Tensor:
        images = NormalizeImage(*_IMAGENET)(pixels)
        model = _model(self.model, self._revision, images.device)
        rows, columns = (side // model.config.patch_size for side in images.shape[-2:])
        patches = rows * columns
        views = [model(view).last_hidden_state[:, -patches:] for view in (images, images.flip(-1))]
        return torch.stack(views, dim=1).half()
