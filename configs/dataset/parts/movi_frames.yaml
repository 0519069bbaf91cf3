# Nine frames of each training video, and all frames in evaluation.
train_transforms:
  02_sample_frames:
    _target_: ocl_data.transforms.SampleSlices
    n_slices_per_input: 9
    fields: [image]
    dim: 0
    seed: 457834752
    per_epoch: false
    shuffle_buffer_size: 1000
eval_transforms:
  02_sample_frames:
    _target_: ocl_data.transforms.SampleSlices
    n_slices_per_input: -1
    fields: [image, mask]
    dim: 0
    seed: 457834753
    shuffle_buffer_size: 1
