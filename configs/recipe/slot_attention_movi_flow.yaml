# @package dataset
# Slot Attention with optical flow, for the movi_*_image datasets.
defaults:
  - slot_attention_movi
  - _self_

train_transforms:
  02_sample_frames:
    fields: [image, backward_flow]
  03_preprocessing: &flow
    transforms:
      backward_flow:
        _target_: torchvision.transforms.Compose
        transforms:
          - _target_: ocl_data.preprocessing.FlowToTensor
          - _target_: torchvision.transforms.Resize
            size: ${dataset.image_size}
            antialias: false
eval_transforms:
  02_sample_frames:
    fields: [image, mask, backward_flow]
  03_preprocessing: *flow
