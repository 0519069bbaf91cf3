# @package dataset
# VOC's evaluation masks in the form of COCO's, and the void pixels as a boolean `ignore_mask`.
defaults:
  - coco_masks
  - _self_

eval_transforms:
  02a_format_consistency:
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      segmentation-instance:
        _target_: ocl_data.preprocessing.IntegerToOneHotMask
  02b_format_consistency:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [segmentation-instance, segmentation-class]
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - _target_: ocl_data.preprocessing.VOCInstanceMasksToDenseMasks
        - _target_: ocl_data.preprocessing.RenameFields
          mapping: {segmentation-instance: instance_mask}
  03a_preprocessing:
    transform:
      ignore_key: ignore_mask
