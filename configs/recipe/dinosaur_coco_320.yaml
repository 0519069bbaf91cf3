# @package dataset
# DINOSAUR as its paper scores it, with masks of 320, for the coco datasets.
defaults:
  - parts/protocol
  - _self_

mask_size: 320
eval_transforms:
  masks:
    transform:
      overlap: highest_class
  protocol:
    transform:
      values: {protocol: dinosaur_coco_320}
