# @package dataset
# SlotDiffusion, for the coco datasets.
defaults:
  - parts/protocol
  - _self_

mask_size: 224
train_transforms:
  annotated:
    _target_: ocl_data.transforms.FilterPresent
    fields: [instance_category]
    advice: This recipe trains on a labelled split of dataset=coco.
  images_only:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: []
    transform: {_target_: ocl_data.preprocessing.DropEntries, keys: [instance_category]}
  pixels:
    transforms:
      image:
        interpolation: bilinear
        long_side: round
        offset: floor
        mean: 0.5
        std: 0.5
        flip_first: true
eval_transforms:
  masks:
    transform:
      grid: {nearest: opencv, long_side: round, offset: floor}
      renumber: true
  pixels:
    transforms:
      image:
        interpolation: bilinear
        long_side: round
        offset: floor
        mean: 0.5
        std: 0.5
  protocol:
    transform:
      values: {protocol: slotdiffusion_coco}
