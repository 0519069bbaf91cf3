# Multi-dSprites, coloured on grey.
# Recipes: basic, slot_attention_multi_dsprites
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites_colored_on_grayscale/train
val_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites_colored_on_grayscale/val
test_shards: ${oc.env:DATASET_PREFIX}/multi_dsprites_colored_on_grayscale/test
kinds:
  image: image
  mask: planes:background
