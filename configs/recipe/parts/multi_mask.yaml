# @package dataset
# Evaluation masks that are stored as planes, as float32 one-hot planes.
eval_transforms:
  03_preprocessing:
    transforms:
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: multi
        size: ${dataset.mask_size}
