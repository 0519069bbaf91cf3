# Pascal VOC 2012 segmentation, with SBD for training.
# Recipes: basic_voc, basic_image, dinosaur_voc, slot_attention_voc, slate_voc, spot_voc
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/voc2012/trainaug
val_shards: ${oc.env:DATASET_PREFIX}/voc2012/val
use_autopadding: true
fields: [image]  # Not all: the lists in `labels` have unequal lengths.
kinds:
  image: image
  segmentation-class: ids:void=255
  segmentation-instance: ids:void=255
