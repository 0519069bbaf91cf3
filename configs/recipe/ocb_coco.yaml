# @package dataset
# object_centric_bench, as in DIAS and SmoothSA, for coco_panoptic.
defaults:
  - parts/protocol
  - _self_

image_size: 256
mask_size: 256
train_transforms:
  pixels:
    transforms:
      image:
        interpolation: bilinear
        antialias: true
        crop: random_resized
        scale: [0.75, 1.0]
        scale_of: square
eval_transforms:
  masks:
    transform:
      _target_: ocl_data.preprocessing.PreparePanopticMasks
      grid: {crop_first: square, offset: floor}
      background: stuff
  pixels:
    transforms:
      image:
        interpolation: bilinear
        antialias: true
        crop_first: square
        offset: floor
  protocol:
    transform:
      values: {protocol: ocb_coco}
