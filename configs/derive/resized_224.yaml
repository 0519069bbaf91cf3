# `image_224`: the image with a short side of 224, uncompressed, for dinosaur_coco_resized.
kinds: {image_224: image}
transforms:
  01_resize:
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      image:
        _target_: ocl_data.preprocessing.PrepareImage
        size: 224
        interpolation: bicubic
        normalize: false
  02_name:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [image]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {image: image_224.npy}
