# Multi-dSprites, black and white.
# Recipes: basic, slot_attention_multi_dsprites
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites_binarized/train
val_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites_binarized/val
test_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites_binarized/test
kinds:
  image: image
  mask: planes:background
