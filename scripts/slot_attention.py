"""Small autoencoders with Slot Attention (Locatello et al., 2020), of pixels and of features."""

import itertools

import torch
from torch import Tensor, nn


def grid(side: int) -> Tensor:
    """side*side,4: each position's distances to the four borders."""
    steps = torch.linspace(0, 1, side)
    positions = torch.cartesian_prod(steps, steps)
    return torch.cat([positions, 1 - positions], dim=1)


def mlp(*sizes: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU(inplace=True)) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


class SlotAttention(nn.Module):
    """Slots compete for the inputs through a softmax over slots, for a few rounds."""

    def __init__(self, n_slots: int, width: int, rounds: int = 3) -> None:
        super().__init__()
        self.rounds = rounds
        self.initial = nn.Parameter(torch.randn(n_slots, width))
        self.keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width, False))
        self.queries = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width, False))
        self.update = nn.GRUCell(width, width)
        self.refine = nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width))

    def forward(self, inputs: Tensor, slots: Tensor | None = None) -> Tensor:
        keys, values = self.keys_values(inputs).chunk(2, dim=-1)
        if slots is None:
            slots = self.initial.expand(len(inputs), -1, -1)
        for _ in range(self.rounds):
            scores = self.queries(slots) @ keys.mT / keys.shape[-1] ** 0.5
            attention = scores.softmax(dim=1) + 1e-8
            means = attention / attention.sum(dim=2, keepdim=True) @ values
            slots = self.update(means.flatten(0, 1), slots.flatten(0, 1)).view_as(means)
            slots = slots + self.refine(slots)
        return slots


class Autoencoder(nn.Module):
    """From images of `side` pixels to their reconstruction B,C,H,W and slot masks B,K,H,W."""

    positions: Tensor

    def __init__(self, side: int, n_slots: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("positions", grid(side))
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 1), nn.ReLU(inplace=True)),
        )
        self.encoder_positions = nn.Linear(4, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))
        self.slot_attention = SlotAttention(n_slots, width)
        self.decoder_slots = nn.Linear(width, width)
        self.decoder_positions = nn.Linear(4, width)
        self.decoder = nn.Sequential(nn.ReLU(inplace=True), mlp(width, width, 4))
        self.colour = nn.Linear(width, 3)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images).flatten(2).mT + self.encoder_positions(self.positions)
        slots = self.slot_attention(self.mix(features))
        broadcast = self.decoder_slots(slots)[:, :, None] + self.decoder_positions(
            4 * self.positions - 2
        )
        decoded = self.decoder(broadcast).mT.unflatten(-1, (self.side, self.side))
        masks = (4 * decoded[:, :, 3]).softmax(dim=1)
        colours = self.colour(slots)[..., None, None] + 0.1 * decoded[:, :, :3]
        return (masks[:, :, None] * colours).sum(dim=1), masks


class FeatureAutoencoder(nn.Module):
    """As DINOSAUR (Seitzer et al., 2023): from features B,T,N,D to them again, and masks B,T,K,N.

    Each frame's slots start from those of the frame before it.
    """

    def __init__(self, patches: int, channels: int, n_slots: int, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.LayerNorm(channels), mlp(channels, 2 * width, width))
        self.slot_attention = SlotAttention(n_slots, width)
        self.positions = nn.Parameter(0.02 * torch.randn(patches, width))
        self.decoder = nn.Sequential(mlp(width, 4 * width, 4 * width), nn.ReLU(inplace=True))
        self.alpha, self.output = nn.Linear(4 * width, 1), nn.Linear(4 * width, channels)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        slots: list[Tensor] = []
        for frame in self.encoder(features).unbind(1):
            slots.append(self.slot_attention(frame, slots[-1] if slots else None))
        hidden = self.decoder(torch.stack(slots, 1)[..., None, :] + self.positions)
        masks = self.alpha(hidden).softmax(dim=2)
        # The last layer is linear, so the slots can be mixed before it.
        return self.output((masks * hidden).sum(dim=2)), masks[..., 0]
