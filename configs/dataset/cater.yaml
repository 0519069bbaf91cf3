# CATER with masks, as videos.
# Recipes: basic, savi_cater
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/cater_with_masks/train
val_shards: ${oc.env:DATASET_PREFIX}/cater_with_masks/val
test_shards: ${oc.env:DATASET_PREFIX}/cater_with_masks/test
kinds:
  image: image
  mask: planes:background
