# @package dataset
# SAVi on clips of six frames, for cater and cater6.
defaults:
  - parts/unit@train_transforms.03_preprocessing
  - parts/unit@eval_transforms.03_preprocessing
  - parts/multi_mask
  - _self_

image_size: null
mask_size: null
train_transforms:
  02_sample_clip:
    _target_: ocl_data.transforms.SampleConsecutive
    n_consecutive: 6
    fields: [image]
