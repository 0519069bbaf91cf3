# Pascal VOC 2012 detection.
# Recipes: basic_image
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/voc2012_detection/train
val_shards: ${oc.env:DATASET_PREFIX}/voc2012_detection/val
test_shards: ${oc.env:DATASET_PREFIX}/voc2012_detection/test
use_autopadding: true
fields: [image]  # Not all: the lists in `labels` have unequal lengths.
kinds:
  image: image
