# @package dataset
# Evaluation masks as uint8 planes that hold class ids: one per object, and one per class.
mask_size: ${dataset.image_size}
eval_transforms:
  03a_preprocessing:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [image, instance_mask, instance_category, instance_class]
    transform:
      _target_: ocl_data.preprocessing.PrepareInstanceMasks
      size: ${dataset.mask_size}
      crop: center
