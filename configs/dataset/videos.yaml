# Your own videos, from `ocl-data convert videos`. Set train_shards, val_shards and test_shards.
# Recipes: basic_video
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX,outputs}/videos/train
kinds:
  video: image
  segmentations: ids:void=255
