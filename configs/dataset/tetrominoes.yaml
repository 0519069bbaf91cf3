# Tetrominoes.
# Recipes: basic, basic_image, slot_attention_tetrominoes
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/tetrominoes/train
val_shards: ${oc.env:DATASET_PREFIX}/tetrominoes/val
test_shards: ${oc.env:DATASET_PREFIX}/tetrominoes/test
kinds:
  image: image
  mask: planes:background
