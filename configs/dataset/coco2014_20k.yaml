# COCO20k, for validation only.
defaults:
  - base
  - _self_

val_shards: ${oc.env:DATASET_PREFIX}/coco2014/20k
use_autopadding: true
