# Physion's training subset in the papers' split, and its test videos.
# Recipes: basic_video
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/physion/train
val_shards: ${oc.env:DATASET_PREFIX}/physion/val
test_shards: ${oc.env:DATASET_PREFIX}/physion/test
kinds:
  video: image
