# MOVi-F at 128x128, as videos. Its test split is the validation split.
# Recipes: basic
defaults:
  - base
  - parts/movi@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_f/train
val_shards: ${oc.env:DATASET_PREFIX}/movi_f/val
test_shards: ${oc.env:DATASET_PREFIX}/movi_f/val
