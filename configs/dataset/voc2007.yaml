# Pascal VOC 2007 segmentation.
# Recipes: basic_voc, basic_image, dinosaur_voc, slot_attention_voc, slate_voc
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/voc2007/train
val_shards: ${oc.env:DATASET_PREFIX}/voc2007/val
test_shards: ${oc.env:DATASET_PREFIX}/voc2007/test
use_autopadding: true
fields: [image]  # Not all: the lists in `labels` have unequal lengths.
kinds:
  image: image
  segmentation-class: ids:void=255
  segmentation-instance: ids:void=255
