# OBJ3D.
# Recipes: basic_video
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/obj3d/train
val_shards: ${oc.env:DATASET_PREFIX}/obj3d/val
test_shards: ${oc.env:DATASET_PREFIX}/obj3d/test
kinds:
  video: image
