# An image step: bilinear, with values from -1 to 1.
_target_: ocl_data.transforms.SimpleTransform
batch_transform: false
transforms:
  image:
    _target_: ocl_data.preprocessing.PrepareImage
    size: ${dataset.image_size}
    interpolation: bilinear
    crop: null
    flip: false
    mean: 0.5
    std: 0.5
    normalize: true
