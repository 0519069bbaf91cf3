# @package dataset
# Slot Attention, for clevr, clevr6 and clevr5.
defaults:
  - parts/half@train_transforms.03_preprocessing
  - parts/half@eval_transforms.03_preprocessing
  - parts/name_protocol
  - _self_

image_size: 128
mask_size: ${dataset.image_size}
train_transforms:
  03_preprocessing:
    transforms:
      image: {crop_first: 192}
eval_transforms:
  03_preprocessing:
    transforms:
      image: {crop_first: 192}
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: binary
        size: ${dataset.mask_size}
        crop_first: 192
  protocol:
    transform:
      values: {protocol: slot_attention_clevr}
      picture: ${oc.select:dataset.eval_transforms.03_preprocessing.transforms.image,null}
      rules:
        mask: ${oc.select:dataset.eval_transforms.03_preprocessing.transforms.mask,null}
