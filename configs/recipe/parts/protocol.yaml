# @package dataset
# What the papers' image protocols share. Steps run in the order masks, pixels, protocol.
defaults:
  - imagenet@train_transforms.pixels
  - imagenet@eval_transforms.pixels
  - planes
  - name_protocol
  - _self_

image_size: 224
train_transforms:
  pixels:
    transforms:
      image: {crop: center, flip: true}
eval_transforms:
  masks:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: []  # The function declares them.
    transform:
      _target_: ocl_data.preprocessing.PrepareCocoMasks
      grid:
        _target_: ocl_data.preprocessing.MaskGrid
        size: ${dataset.mask_size}
      planes: ${evaluation.planes}
  pixels:
    transforms:
      image: {crop: center}
  protocol:
    transform:
      picture: ${oc.select:dataset.eval_transforms.pixels.transforms.image,null}
      rules:
        masks: ${oc.select:dataset.eval_transforms.masks,null}
