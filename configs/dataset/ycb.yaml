# UnsupObjSeg's YCB. Its test split also serves as validation.
# Recipes: basic_ids
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ycb/train
val_shards: ${oc.env:DATASET_PREFIX}/ycb/test
test_shards: ${oc.env:DATASET_PREFIX}/ycb/test
kinds:
  image: image
  mask: ids
