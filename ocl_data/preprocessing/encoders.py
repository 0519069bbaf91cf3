"""Frozen vision models whose features `precompute` stores. Training never loads them."""

import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from ocl_data.errors import ConfigError, import_extra, require_count, require_positive
from ocl_data.preprocessing.images import NormalizeImage
from ocl_data.steps.halves import key_of
from ocl_data.types import Array, names

Network = Callable[[torch.Tensor], Any]  # From uint8 B,H,W,3 to features B,N,D.
KEYS = "attention_keys"


def _device(name: str | None) -> torch.device:
    """By default a GPU, if there is one."""
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"The device {name!r} cannot be used: {error}") from error


def _require_flags(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise ConfigError(f"encoder.{name} is true or false, without quotes, not {value!r}.")


def _version_text(version: Any, why: str) -> str:
    if version is None or version == "":
        raise ConfigError(
            f"{why}, so give it a version, as in encoder.version=v1. Change the version whenever "
            "its code or weights change, since features are reused under an equal one."
        )
    if not isinstance(version, str | int):  # YAML reads 1.1 and 1.10 as one number.
        raise ConfigError(f"encoder.version is a text such as v{version}, not {version!r}.")
    return str(version)


def _module_of(model: Any) -> torch.nn.Module | None:
    """The model itself, or the module whose method it is."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def _instantiated(config: Mapping[str, Any]) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(dict(config), _convert_="all")
    except InstantiationException as error:
        raise ConfigError(
            f"encoder.model cannot be made: {error.__cause__ or error}\nIts `_target_` must be an "
            "importable class or function that makes the model from the other settings. If it "
            "takes the pictures itself, add +encoder.model._partial_=true."
        ) from error


class Encoder:
    """Your own model, as the `encoder` of a DataModule. Batches gain its features, as float16.

    Args:
        model: From float32 pictures B,3,H,W to patch features B,N,D: a module, a method of one, a
            function, or a config with a `_target_` that makes one. Only `precompute` builds a
            config. A module that a function calls is yours to put in eval mode and on the device.
        version: Change it whenever the model's code or weights change. Stored features are used
            only under the same version, config, `mean` and `std`.
        mean: What the model expects, on a scale of 0 to 1. The recipe's does not apply to it.
        std: Likewise.
        keep_image: False leaves the pictures out of training batches, and does not read them.
        pictures: The fields to encode. By default, all pictures that `PrepareImage` prepares.
        name: The field of the features. With several pictures, each has `<picture>_<name>`.
        batch_size: The pictures that the model is given at once.
    """

    def __init__(
        self,
        model: Any,
        version: str | int,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        keep_image: bool = True,
        pictures: Sequence[str] | None = None,
        name: str = "features",
        batch_size: int = 32,
    ) -> None:
        if not (model.get("_target_") if isinstance(model, Mapping) else callable(model)):
            raise ConfigError(
                "The encoder needs a `model`: a module, a function, or a config that makes one, "
                "as in encoder.model._target_=my_package.MyNetwork."
            )
        self.model, self._normalize = model, NormalizeImage(mean, std)
        self.version: str | None = _version_text(version, "Your model is not inspected")
        self._set_use(keep_image, pictures, name, batch_size)

    def _set_use(
        self, keep_image: bool, pictures: Sequence[str] | None, name: str, batch_size: int
    ) -> None:
        _require_flags(keep_image=keep_image)
        require_count(batch_size=batch_size)
        require_positive(batch_size=batch_size or 0)
        self.keep_image, self.pictures = keep_image, names(pictures or ())
        self.batch_size = batch_size
        self.tensors = {str(name): "output"}  # The fields that it adds, with what each holds.

    def key(self, tensor: str) -> str:
        """Tells one model's features from another's, without loading it."""
        if isinstance(self.model, Mapping):  # A digest, since its settings may hold a secret.
            settings = json.dumps(self.model, sort_keys=True, default=repr)
            model = f"{self.model['_target_']} {xxhash.xxh3_64_hexdigest(settings.encode())}"
        else:
            model = getattr(self.model, "__qualname__", type(self.model).__qualname__)
        mean, std = self._normalize.mean, self._normalize.std
        return key_of(model=model, version=self.version, mean=mean, std=std)

    def _network(self, tensor: str, device: torch.device) -> Network:
        if isinstance(self.model, Mapping):
            model = _instantiated(self.model)
        elif _module_of(self.model) is not None:
            model = copy.deepcopy(self.model)  # The user's keeps its device and its mode.
        else:
            model = self.model
        if (module := _module_of(model)) is not None:
            module.to(device).eval()
        return lambda pixels: model(self._normalize(pixels))

    def load(self, tensor: str, device: str | None) -> Callable[[Array], Array]:
        """The function from uint8 ...,H,W,C to one of the `tensors`, as float16 ...,N,D."""
        place = _device(device)
        with torch.random.fork_rng(devices=[]):  # Making a model draws its first weights.
            network = self._network(tensor, place)
        return functools.partial(_encoded, network, place, self.batch_size)


def _as_float16(features: Any, count: int) -> Array:
    if not (isinstance(features, torch.Tensor) and features.ndim == 3 and len(features) == count):
        found = getattr(features, "shape", type(features).__name__)
        raise ConfigError(
            f"The model must give a tensor B,N,D for its {count} picture(s), not {found}. For a "
            "map B,D,H,W, return `features.flatten(2).mT`."
        )
    if not (half := features.half()).isfinite().all():
        raise ConfigError(
            f"The model gives values up to {features.abs().max().item():g}, and float16 holds only "
            "finite ones up to 65504. Scale them, or take another layer."
        )
    return half.cpu().numpy()


@torch.no_grad()
def _encoded(network: Network, device: torch.device, batch_size: int, pixels: Array) -> Array:
    if (bands := pixels.shape[-1]) not in (1, 3):
        raise ConfigError(f"An encoder takes grey or RGB pictures, and these have {bands} bands.")
    pictures = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).flatten(0, -4)
    parts = [
        _as_float16(network(some.to(device).expand(-1, -1, -1, 3).contiguous()), len(some))
        for some in pictures.split(batch_size)
    ]
    return np.concatenate(parts).reshape(*pixels.shape[:-3], *parts[0].shape[1:])


class TimmEncoder(Encoder):
    """A vision transformer of `timm`: a block's output before the final LayerNorm, without CLS.

    Pictures are normalised as the checkpoint expects, and its position embeddings are resized to
    them as `timm` does. It needs the extra `encoders`.

    Args:
        checkpoint: A name with its tag, such as "vit_base_patch16_224.dino". With a `version`, also
            "hf-hub:OWNER/NAME" or "local-dir:FOLDER".
        block: Counted from 1. By default the last.
        attention_keys: Also give the field `attention_keys`: that block's keys, of all heads.
        version: Change it whenever other weights take the checkpoint's name.
        keep_image: As for `Encoder`.
        pictures: Likewise.
        name: Likewise.
        batch_size: Likewise.
    """

    def __init__(
        self,
        checkpoint: str,
        block: int | None = None,
        attention_keys: bool = False,
        version: str | int | None = None,
        keep_image: bool = True,
        pictures: Sequence[str] | None = None,
        name: str = "features",
        batch_size: int = 32,
    ) -> None:
        self.checkpoint, self.block, self.version = str(checkpoint), block, None
        if ":" in self.checkpoint or version is not None:
            self.version = _version_text(version, f"The weights of {checkpoint!r} may change")
        if ":" not in self.checkpoint and "." not in self.checkpoint:
            raise ConfigError(
                f"The checkpoint {checkpoint!r} has no tag, so its weights depend on timm's "
                "version. Add one, as in vit_base_patch16_224.dino."
            )
        require_count(block=block)
        require_positive(block=block)
        _require_flags(attention_keys=attention_keys)
        self._set_use(keep_image, pictures, name, batch_size)
        if attention_keys:
            if name == KEYS:
                raise ConfigError(f"The keys are called {KEYS!r}. Choose another encoder.name.")
            self.tensors[KEYS] = "keys"

    def key(self, tensor: str) -> str:
        return key_of(timm=self.checkpoint, block=self.block, tensor=tensor, version=self.version)

    def _network(self, tensor: str, device: torch.device) -> Network:
        timm = import_extra("timm", "encoders")
        try:
            model = timm.create_model(self.checkpoint, pretrained=True, dynamic_img_size=True)
        except Exception as error:
            raise ConfigError(
                f"timm cannot load {self.checkpoint!r} as a vision transformer ({error}). Check "
                "the name and the network. For another kind of model, use encoder=own."
            ) from error
        if (block := self.block or len(model.blocks)) > len(model.blocks):
            raise ConfigError(
                f"encoder.block is {block}, and {self.checkpoint} has {len(model.blocks)} blocks."
            )
        return _BlockOutput(model.to(device).eval(), block - 1, tensor == "keys")


class _BlockOutput:
    """One block's output or keys, for the patches alone."""

    def __init__(self, model: Any, index: int, gives_keys: bool) -> None:
        self._model, self._index, self._gives_keys = model, index, gives_keys
        self._normalize = NormalizeImage(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        self._projected: list[torch.Tensor] = []
        if gives_keys:
            keep = self._projected.append
            model.blocks[index].attn.qkv.register_forward_hook(lambda _, __, made: keep(made))

    def __call__(self, pixels: torch.Tensor) -> Any:
        (height, width), (rows, columns) = pixels.shape[1:3], self._model.patch_embed.patch_size
        if height % rows or width % columns:
            raise ConfigError(
                f"Pictures of {height}x{width} do not divide into the encoder's patches of {rows}. "
                f"Set another size, such as dataset.image_size={max(height // rows, 1) * rows}."
            )
        [output] = self._model.forward_intermediates(
            self._normalize(pixels),
            indices=[self._index],
            norm=False,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        if not self._gives_keys:
            return output
        if not self._projected:
            raise ConfigError("This model's keys do not come from `attn.qkv`. Use encoder=own.")
        return self._projected.pop()[:, -output.shape[1] :].chunk(3, dim=-1)[1]
