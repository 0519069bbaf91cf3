# @package dataset
# DINOSAUR on the whole image squeezed to a square, for the coco datasets.
defaults:
  - dinosaur_coco
  - _self_

train_transforms:
  03b_preprocessing:
    transforms:
      image: {size: ["${dataset.image_size}", "${dataset.image_size}"], crop: null}
eval_transforms:
  03b_preprocessing:
    transforms:
      image: {size: ["${dataset.image_size}", "${dataset.image_size}"], crop: null}
  03a_preprocessing:
    transform: {size: ["${dataset.mask_size}", "${dataset.mask_size}"], crop: null}
  protocol: null
