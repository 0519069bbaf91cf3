"""Tiny encoders whose results are exact, so that a batch's features can be checked bit for bit."""

import torch

from ocl_data.preprocessing import NormalizeImage

OWN = "encoder=own", "encoder.model._target_=tests.support.encoders.Rows", "encoder.version=v1"


class Rows(torch.nn.Module):
    """A patch for each row of pixels. Those of a mirrored picture are no reordering of them."""

    def __init__(self, scale=255):
        super().__init__()
        self.scale = scale

    def forward(self, pictures):
        assert not self.training and not torch.is_grad_enabled()
        return (pictures * self.scale).round().movedim(1, -1).flatten(2)


def rows_of(pictures, mean=None, std=None):
    """What `Rows` gives for a batch's pictures ...,C,H,W, which were normalised with these."""
    black, white = (
        NormalizeImage(mean, std)(torch.full((1, 1, 3), level, dtype=torch.uint8))
        for level in (0, 255)
    )
    return (255 * (pictures - black) / (white - black)).round().movedim(-3, -1).flatten(-2).half()
