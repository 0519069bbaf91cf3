# The CLEVR scenes with up to six objects.
# Recipes: basic, basic_image, slot_attention_clevr, slate_clevr, slot_masking_clevr, occluded_slot_attention_clevr
defaults:
  - clevr
  - _self_

fields: [image]
train_transforms:
  01_clevr6_subset: &subset
    _target_: ocl_data.transforms.Filter
    fields: [visibility]
    predicate:
      _target_: ocl_data.preprocessing.HasAtMostObjects
      count: 6
eval_transforms:
  01_clevr6_subset: *subset
