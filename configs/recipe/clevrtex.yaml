# @package dataset
# ClevrTex's own benchmark, for the clevrtex datasets.
defaults:
  - parts/unit@train_transforms.pixels
  - parts/unit@eval_transforms.pixels
  - parts/name_protocol
  - _self_

image_size: 128
mask_size: 128
train_transforms:
  pixels: &pixels
    transforms:
      image: {crop_first: 192, antialias: true}
eval_transforms:
  check:
    _target_: ocl_data.transforms.RequireShapes
    shapes: {mask: "240,320,1"}  # The crop is 0.8 of the short side.
    advice: >-
      This recipe is for ClevrTex's scenes with their masks: use dataset=clevrtex, clevrtex_camo or
      clevrtex_outd.
  masks:
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      mask:
        _target_: ocl_data.preprocessing.PrepareMask
        kind: map
        size: ${dataset.mask_size}
        crop_first: 192
  pixels: *pixels
  protocol:
    transform:
      values: {protocol: clevrtex}
      picture: ${oc.select:dataset.eval_transforms.pixels.transforms.image,null}
      rules:
        masks: ${oc.select:dataset.eval_transforms.masks,null}
