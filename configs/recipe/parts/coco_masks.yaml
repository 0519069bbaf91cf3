# @package dataset
# Evaluation masks as uint8 planes that hold class ids: one per object, and one per class.
mask_size: ${dataset.image_size}
eval_transforms:
  03a_preprocessing:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [image, instance_mask, instance_category]
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - _target_: ocl_data.preprocessing.InstanceMasksToDenseMasks
        - _target_: ocl_data.preprocessing.AddSegmentationMaskFromInstanceMask
        - _target_: ocl_data.preprocessing.AddEmptyMasks
          mask_keys: [instance_mask, segmentation_mask]
        - _target_: ocl_data.preprocessing.DropEntries
          keys: [instance_category]
  03b_preprocessing:
    transforms:
      instance_mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: dense
        size: ${dataset.mask_size}
        crop: center
      segmentation_mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: dense
        size: ${dataset.mask_size}
        crop: center
