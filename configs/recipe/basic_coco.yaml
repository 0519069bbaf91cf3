# @package dataset
# Image and one `mask` plane per object, for the coco datasets.
defaults:
  - basic_image
  - _self_

mask_size: ${dataset.image_size}
eval_transforms:
  02_mask:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [instance_mask]
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - {_target_: ocl_data.preprocessing.AddEmptyMasks, mask_keys: instance_mask}
        - {_target_: ocl_data.preprocessing.RenameFields, mapping: {instance_mask: mask}}
  03_preprocessing:
    transforms:
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: binary
        size: ${dataset.mask_size}
        crop: center
