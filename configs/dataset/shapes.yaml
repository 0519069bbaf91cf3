# Generated coloured shapes with masks.
# Recipes: basic, basic_image, slot_attention_shapes
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/shapes/train
val_shards: ${oc.env:DATASET_PREFIX}/shapes/val
test_shards: ${oc.env:DATASET_PREFIX}/shapes/test
kinds:
  image: image
  mask: planes:background
