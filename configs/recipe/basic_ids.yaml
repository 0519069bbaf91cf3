# @package dataset
# Square images, and in evaluation a plane for each id of the mask, for masks that hold ids.
defaults:
  - basic_image
  - parts/pick_mask
  - _self_

mask_size: ${dataset.image_size}
use_autopadding: true
eval_transforms:
  03_preprocessing:
    transforms:
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: ids
        size: ${dataset.mask_size}
        crop: center
