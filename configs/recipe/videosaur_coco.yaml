# @package dataset
# VideoSAUR's DINOSAUR with DINOv2, for the coco datasets.
defaults:
  - parts/protocol
  - _self_

mask_size: 224
train_transforms:
  pixels:
    transforms:
      image:
        crop: random
eval_transforms:
  masks:
    transform:
      grid: {crop_first: square}
      classes: null
  pixels:
    transforms:
      image:
        crop_first: square
  protocol:
    transform:
      values: {protocol: videosaur_coco}
