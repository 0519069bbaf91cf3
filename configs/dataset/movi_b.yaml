# MOVi-B at 128x128, as videos. Its test split is the validation split.
# Recipes: basic
defaults:
  - base
  - parts/movi@_here_
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_b/train
val_shards: ${oc.env:DATASET_PREFIX}/movi_b/val
test_shards: ${oc.env:DATASET_PREFIX}/movi_b/val
eval_transforms:
  00_2_adapt_mask_format:
    transforms:
      mask: {max_instances: 10}
