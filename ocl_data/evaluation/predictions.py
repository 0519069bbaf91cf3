"""Slot masks that a user saved by sample key, in an `.npz` file or a folder of `.npy` files."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ocl_data.errors import ConfigError, DataError
from ocl_data.types import Array

_HOW = "Save each sample's soft masks K,h,w, or T,K,h,w for video, under its `__key__`."


@contextmanager
def _readable(what: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"{what} is not a NumPy file of numbers ({error}). {_HOW}") from error


class Predictions:
    """It reads one sample's masks at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self.used = path, set[str]()
        if path.is_dir():
            self.keys = {file.stem for file in path.glob("*.npy")}
        else:
            with _readable(path):
                self._archive = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True)
            self.keys = set(self._archive)
        if not self.keys:
            raise DataError(f"{path} holds no `.npy` arrays. {_HOW}")
        self.of_videos = self._load(min(self.keys)).ndim == 4

    def _load(self, key: str) -> Array:
        with _readable(f"{key!r} in {self.path}"):
            masks: Array = (
                np.load(self.path / f"{key}.npy") if self.path.is_dir() else self._archive[key]
            )
            masks = np.asarray(masks).astype(np.float32)
        if masks.ndim not in (3, 4):
            raise DataError(f"{key!r} in {self.path} has the shape {masks.shape}. {_HOW}")
        return masks

    def of(self, key: str, frames: torch.Tensor | None) -> torch.Tensor | None:
        """A sample's masks. A clip without its own takes its `frames` of the whole video's."""
        video = key.rpartition("_")[0]
        names = [key] if frames is None else [key, video, f"{video}_0"]
        for name in (name for name in names if name in self.keys):
            masks = torch.from_numpy(self._load(name))
            if frames is not None and (
                name != key or (len(masks) != len(frames) and not frames[0])
            ):
                if int(frames.max()) >= len(masks):
                    raise ConfigError(
                        f"{name!r} in {self.path} has {len(masks)} frames, but the protocol scores "
                        f"frame {int(frames.max())} of that video."
                    )
                masks = masks[frames]
            self.used.add(name)
            return masks
        return None
