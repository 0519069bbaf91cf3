# @package dataset
# The same study with a ResNet, for the coco datasets.
defaults:
  - feature_reconstruction_coco
  - _self_

image_size: 128
