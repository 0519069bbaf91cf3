# @package dataset
# SPOT, for coco. Crowds are objects.
defaults:
  - parts/protocol
  - _self_

mask_size: 320
train_transforms:
  pixels:
    transforms:
      image:
        interpolation: bilinear
        antialias: true
eval_transforms:
  masks:
    transform:
      grid: {nearest: pillow}
      crowds: true
      overlap: first
      classes: rank
  pixels:
    transforms:
      image:
        interpolation: bilinear
        antialias: true
  protocol:
    transform:
      values: {protocol: spot_coco}
