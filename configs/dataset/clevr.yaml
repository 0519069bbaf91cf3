# CLEVR with masks.
# Recipes: basic, basic_image, slot_attention_clevr, slate_clevr, slot_masking_clevr
defaults:
  - base
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevr_with_masks/train
val_shards: ${oc.env:DATASET_PREFIX}/clevr_with_masks/val
test_shards: ${oc.env:DATASET_PREFIX}/clevr_with_masks/test
kinds:
  image: image
  mask: planes:background
