# @package dataset
# Image and one-hot `mask`, for voc2007 and voc2012_trainaug.
defaults:
  - basic_image
  - _self_

mask_size: ${dataset.image_size}
eval_transforms:
  02_mask:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [segmentation-instance]
    transform: {_target_: ocl_data.preprocessing.RenameFields, mapping: {segmentation-instance: mask}}
  03_preprocessing:
    transforms:
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: ids
        size: ${dataset.mask_size}
        crop: center
