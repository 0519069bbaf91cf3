# MOVi's masks as one plane for the background and one for each of up to 23 objects.
defaults:
  - video@_here_
  - _self_

kinds:
  video: image
  segmentations: ids
  depth: depth:of=video
  forward_flow: flow:of=video
  backward_flow: flow:of=video
  instance_bboxes: boxes:of=video
eval_transforms:
  00_2_adapt_mask_format:
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      mask:
        _target_: ocl_data.preprocessing.IntegerToOneHotMask
        ignore_typical_background: false
        output_axis: -4
        max_instances: 23
