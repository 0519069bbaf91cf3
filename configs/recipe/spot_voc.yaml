# @package dataset
# SPOT, for voc2012_trainaug. Void is background.
defaults:
  - parts/protocol
  - _self_

mask_size: 320
train_transforms:
  pixels:
    transforms:
      image:
        interpolation: bilinear
        antialias: true
        crop: random
eval_transforms:
  masks:
    transform:
      _target_: ocl_data.preprocessing.PrepareVocMasks
      grid: {nearest: pillow}
  pixels:
    transforms:
      image:
        interpolation: bilinear
        antialias: true
  protocol:
    transform:
      values: {protocol: spot_voc}
