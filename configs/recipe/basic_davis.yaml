# @package dataset
# Clips of two frames, and whole videos with a one-hot mask in evaluation, for davis.
defaults:
  - basic_image
  - _self_

image_size: 224
mask_size: ${dataset.image_size}
eval_batch_size: 1
train_transforms:
  02_sample_clip:
    _target_: ocl_data.transforms.SampleConsecutive
    n_consecutive: 2
    fields: [image]
eval_transforms:
  03_preprocessing:
    transforms:
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: ids
        size: ${dataset.mask_size}
        crop: center
