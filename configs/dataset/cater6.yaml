# The CATER videos with up to six slots in use.
# Recipes: basic, savi_cater
defaults:
  - cater
  - _self_

fields: [image]
train_transforms:
  01_cater6_subset: &subset
    _target_: ocl_data.transforms.Filter
    fields: [object_positions]
    predicate:
      _target_: ocl_data.preprocessing.HasAtMostObjects
      count: 6
      background: false
eval_transforms:
  01_cater6_subset: *subset
