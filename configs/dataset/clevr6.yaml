# The CLEVR scenes with up to six objects.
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
