# UnsupObjSeg's ScanNet. Its test split also serves as validation.
# Recipes: basic_ids
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/scannet/train
val_shards: ${oc.env:DATASET_PREFIX}/scannet/test
test_shards: ${oc.env:DATASET_PREFIX}/scannet/test
kinds:
  image: image
  mask: ids
