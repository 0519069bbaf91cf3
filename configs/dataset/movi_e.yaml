# MOVi-E at 128x128, as videos. Its test split is the validation split.
# Recipes: basic, videosaur_movi, slotcontrast_movi
defaults:
  - base
  - parts/movi@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_e/train
val_shards: ${oc.env:DATASET_PREFIX}/movi_e/val
test_shards: ${oc.env:DATASET_PREFIX}/movi_e/val
