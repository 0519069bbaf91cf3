# `dino_image` and its DINOv2 `dino_features` both ways round, for dinosaur_coco_features.
batch_size: 16
frame_fields: [dino_features]
aligned_with: image
kinds:
  dino_image: image
  dino_features: features:of=dino_image
transforms:
  01_crop:
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      image:
        _target_: ocl_data.preprocessing.PrepareImage
        size: 224
        interpolation: bicubic
        crop: center
        normalize: false
  02_name:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: [image]
    transform:
      _target_: ocl_data.preprocessing.RenameFields
      mapping: {image: dino_image.npy}
  03_features:
    _target_: ocl_data.transforms.Map
    batch_transform: true
    fields: []
    transform:
      _target_: ocl_data.preprocessing.DinoFeatures
      key: dino_image.npy
      target_key: dino_features.npy
      model: facebook/dinov2-small
