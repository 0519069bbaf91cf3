# DAVIS 2017 at 480p.
# Recipes: basic_davis, davis_unsupervised
defaults:
  - base
  - parts/video@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/davis/train
val_shards: ${oc.env:DATASET_PREFIX}/davis/val
kinds:
  video: image
  segmentations: ids:void=255
