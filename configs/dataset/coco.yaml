# COCO 2017.
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/coco2017/train
val_shards: ${oc.env:DATASET_PREFIX}/coco2017/val
test_shards: ${oc.env:DATASET_PREFIX}/coco2017/test
use_autopadding: true
