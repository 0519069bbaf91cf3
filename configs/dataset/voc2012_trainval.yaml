# Pascal VOC 2012 detection, with train and val together for both.
# Recipes: basic_image
defaults:
  - voc2012
  - _self_

train_shards:
  - ${oc.env:DATASET_PREFIX}/voc2012_detection/train
  - ${oc.env:DATASET_PREFIX}/voc2012_detection/val
val_shards: ${.train_shards}
