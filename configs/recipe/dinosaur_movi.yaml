# @package dataset
# DINOSAUR, for the movi_*_image datasets.
defaults:
  - parts/imagenet@train_transforms.03_preprocessing
  - parts/imagenet@eval_transforms.03_preprocessing
  - parts/multi_mask
  - parts/name_protocol
  - _self_

image_size: 224
mask_size: 128
eval_transforms:
  protocol:
    transform:
      values: {protocol: dinosaur_movi}
      picture: ${oc.select:dataset.eval_transforms.03_preprocessing.transforms.image,null}
      rules:
        frames: ${oc.select:dataset.eval_transforms.02_sample_frames.n_slices_per_input,-1}
        mask: ${oc.select:dataset.eval_transforms.03_preprocessing.transforms.mask,null}
