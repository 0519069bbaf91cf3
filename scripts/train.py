"""Trains a small Slot Attention model to reconstruct images, or an encoder's features.

python scripts/train.py dataset=coco recipe=dinosaur_coco trainer.max_steps=20
python scripts/train.py dataset=coco recipe=spot_coco encoder=dino_vitb16
"""

import logging
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import pytorch_lightning as pl
import torch
from omegaconf import DictConfig
from pytorch_lightning.loggers import CSVLogger
from slot_attention import Autoencoder, FeatureAutoencoder
from torch import Tensor
from torch.nn import functional
from torchvision.utils import save_image

import ocl_data
from ocl_data.cli.app import plain_errors
from ocl_data.config import instantiate
from ocl_data.errors import ConfigError
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery, Protocol, planes_to_ids
from ocl_data.steps.fields import FieldInfo
from ocl_data.types import Kind

Batch = dict[str, Any]


def as_ids(batch: Batch, fields: dict[str, FieldInfo]) -> Batch | None:
    """The objects of a recipe that is no paper's protocol. Overlaps and void pixels are ignored."""
    name = "mask" if "mask" in batch else "instance_mask"
    if (masks := batch.get(name)) is None:
        return None
    masks = masks[..., 0] if masks.shape[-1] == 1 else masks
    # Where a split declares no kind, the recipes' conventions hold.
    usual = "ids:void=255" if masks.ndim == 3 else "planes"
    if masks.ndim > 3 and name == "mask":
        usual = "planes:background"
    kind = fields.get(name, FieldInfo()).kind or Kind.parse(usual)
    if masks.ndim == 3:
        void = (
            torch.zeros_like(masks, dtype=torch.bool) if kind.void is None else masks == kind.void
        )
        return {"instance_mask": masks.long(), "ignore_mask": void}
    ids, ignore = planes_to_ids(masks, background=bool(kind.background))
    if "ignore_mask" in batch and batch["ignore_mask"].numel() == ignore.numel():
        ignore |= batch["ignore_mask"].reshape(ignore.shape).bool()
    return {"instance_mask": ids, "ignore_mask": ignore}


class SlotModel(pl.LightningModule):
    """With `features`, their patches and channels, it reconstructs those, also of videos."""

    def __init__(
        self,
        side: int,
        n_slots: int,
        width: int,
        learning_rate: float,
        recipe: str | None = None,
        features: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.side = side
        self.autoencoder: Autoencoder | FeatureAutoencoder
        if features:
            self.autoencoder = FeatureAutoencoder(*features, n_slots, width)
        else:
            self.autoencoder = Autoencoder(side, n_slots, width)
        protocol = PROTOCOLS.get(recipe or "", Protocol(ignore="ignore_mask"))
        if protocol.kind:  # OCLF's recipes are also used at other sizes, and without crowds.
            protocol = replace(protocol, recipe=None, size=None)
        self.metric = ObjectDiscovery(protocol)
        self.losses: list[Tensor] = []

    def _inputs(self, batch: Batch) -> Tensor:
        if self.hparams["features"]:
            features: Tensor = batch["features"].float()
            return features if features.ndim == 4 else features[:, None]
        images = batch.get("image")
        if not isinstance(images, Tensor) or images.ndim != 4:
            raise ConfigError("This model needs single images in `image`. Choose an image dataset.")
        if images.dtype == torch.uint8:  # No recipe: the stored pixels.
            images = images.movedim(-1, 1) / 127.5 - 1
        return functional.adaptive_avg_pool2d(images, self.side).expand(-1, 3, -1, -1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs = self._inputs(batch)
        loss = functional.mse_loss(self.autoencoder(inputs)[0], inputs)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(inputs))
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        inputs = self._inputs(batch)
        reconstruction, masks = self.autoencoder(inputs)
        loss = functional.mse_loss(reconstruction, inputs)
        self.log("val/loss", loss, prog_bar=True, batch_size=len(inputs), sync_dist=True)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        fields, shown = data.batch_fields("val"), [inputs, reconstruction]
        if self.hparams["features"]:
            pictures = batch[fields["features"].kind.of]
            height, width = pictures.shape[-2:]
            rows = round(math.sqrt(masks.shape[-1] * height / width))
            masks = masks.unflatten(-1, (rows, -1))
            masks, shown = (
                (masks, [pictures[:, 0]]) if pictures.ndim == 5 else (masks[:, 0], [pictures])
            )
        is_video = masks.ndim == 5
        if self.hparams["recipe"] in PROTOCOLS:
            self.metric.update(masks, batch)
        elif not is_video and (truth := as_ids(batch, fields)):
            slots = masks  # The model may see every image as a square.
            if (shape := truth["instance_mask"].shape[-2:])[0] != shape[1]:
                slots = functional.interpolate(masks, shape, mode="bilinear")
            self.metric.update(slots, truth)
        if batch_idx == 0 and self.trainer.is_global_zero:
            path = Path(self.trainer.default_root_dir, "slots.png")
            save_slots([one[:8] for one in shown], masks[:8, 0] if is_video else masks[:8], path)

    def on_validation_epoch_end(self) -> None:
        if self.metric.update_called:
            scores = {f"val/{name}": score for name, score in self.metric.compute().items()}
            self.log_dict(
                scores, prog_bar=True, sync_dist=True, reduce_fx="max"
            )  # All ranks agree.
            self.metric.reset()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.hparams["learning_rate"])
        steps = self.trainer.max_steps

        def factor(step: int) -> float:
            decay = (1 + math.cos(math.pi * step / steps)) / 2 if steps > 0 else 1
            return min((step + 1) / 50, 1) * decay

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def save_slots(shown: list[Tensor], masks: Tensor, path: Path) -> None:
    """A row per image: the input, any reconstruction, and what each slot's mask takes of it."""
    low, high = shown[0].min(), shown[0].max()
    shown = [((one - low) / (high - low + 1e-8))[:, None] for one in shown]
    masks = functional.interpolate(masks, shown[0].shape[-2:], mode="bilinear")[:, :, None]
    tiles = torch.cat([*shown, shown[0] * masks + 0.8 * (1 - masks)], dim=1)
    large = functional.interpolate(tiles.flatten(0, 1), size=96, mode="nearest-exact")
    save_image(large, path, nrow=tiles.shape[1], pad_value=1)


def feature_shape(data: Any) -> tuple[int, int] | None:
    """The patches and channels of an encoder's features, if the config has one."""
    if not getattr(data, "encoder", None):
        return None
    if (found := data.element_spec().get("features")) is None:
        raise ConfigError(
            "This model takes one picture's `features`. Set `encoder.pictures=[NAME]`."
        )
    return tuple(found.shape[-2:])


@hydra.main(config_path=".", config_name="train", version_base="1.3")
def main(config: DictConfig) -> None:
    with plain_errors():
        pl.seed_everything(config.seed, verbose=False)
        data = instantiate(config.dataset)
        model = SlotModel(**config.model, features=feature_shape(data))
        for package in ("lightning.pytorch", "pytorch_lightning"):
            logging.getLogger(package).setLevel(logging.WARNING)
        folder = Path(config.output_dir).resolve()
        trainer = pl.Trainer(
            default_root_dir=folder,
            logger=CSVLogger(folder, name="logs"),
            **{"enable_progress_bar": sys.stderr.isatty(), **config.trainer},
        )
        trainer.fit(model, datamodule=data, ckpt_path=config.ckpt_path)
        scores = trainer.validate(model, datamodule=data, verbose=False)[0]
        if trainer.is_global_zero:
            if model.losses:
                print(f"train/loss {model.losses[0]:.4f} at first, {model.losses[-1]:.4f} at last")
            print(*(f"{name} {value:.4f}" for name, value in scores.items()), sep="\n")
            print(f"Inputs and slots are in {folder / 'slots.png'}")


if __name__ == "__main__":
    ocl_data.register_resolvers()
    main()
