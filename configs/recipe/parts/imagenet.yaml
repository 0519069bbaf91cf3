# An image step: bicubic, normalised with ImageNet's statistics.
_target_: ocl_data.transforms.SimpleTransform
batch_transform: false
transforms:
  image:
    _target_: ocl_data.preprocessing.PrepareImage
    size: ${dataset.image_size}
    interpolation: bicubic
    crop: null
    flip: false
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
    normalize: true
