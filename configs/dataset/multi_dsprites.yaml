# Multi-dSprites, coloured on coloured.
# Recipes: basic, slot_attention_multi_dsprites
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites/train
val_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites/val
test_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites/test
kinds:
  image: image
  mask: planes:background
