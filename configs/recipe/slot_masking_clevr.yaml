# @package dataset
# Slot Attention on CLEVR, with `n_slots` in every sample.
defaults:
  - slot_attention_clevr
  - _self_

train_transforms:
  04_n_slots: &n_slots
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: []
    transform:
      _target_: ocl_data.preprocessing.AddFields
      values: {n_slots: 2}
eval_transforms:
  04_n_slots: *n_slots
  protocol: null
