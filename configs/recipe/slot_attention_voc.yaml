# @package dataset
# Slot Attention, for voc2007 and voc2012_trainaug.
defaults:
  - slot_attention_coco
  - parts/voc_masks
  - _self_
