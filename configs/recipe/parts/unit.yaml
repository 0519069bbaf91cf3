# An image step: bilinear, with values from 0 to 1.
_target_: ocl_data.transforms.SimpleTransform
batch_transform: false
transforms:
  image:
    _target_: ocl_data.preprocessing.PrepareImage
    size: ${dataset.image_size}
    interpolation: bilinear
    crop: null
    flip: false
    mean: null
    std: null
    normalize: true
