# COCO 2017, validated without crowd objects and with the Stuff-164k masks.
defaults:
  - coco
  - _self_

val_shards: ${oc.env:DATASET_PREFIX}/coco2017/val_nocrowd
