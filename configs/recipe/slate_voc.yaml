# @package dataset
# SLATE, for voc2007 and voc2012_trainaug.
defaults:
  - slot_attention_voc
  - _self_
