# @package dataset
# DINOSAUR, for voc2007 and voc2012_trainaug.
defaults:
  - dinosaur_coco_randcrop
  - parts/voc_masks
  - _self_
