# @package dataset
# DINOSAUR with an ImageNet ViT, for the coco datasets.
defaults:
  - dinosaur_coco_randcrop
  - _self_

train_transforms:
  03b_preprocessing:
    transforms:
      image: {mean: 0.5, std: 0.5}
eval_transforms:
  03b_preprocessing:
    transforms:
      image: {mean: 0.5, std: 0.5}
