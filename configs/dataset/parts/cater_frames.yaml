# Three frames of each video.
train_transforms:
  02_sample_frames:
    _target_: ocl_data.transforms.SampleSlices
    n_slices_per_input: 3
    fields: [image]
    dim: 0
    seed: 457834752
    per_epoch: false
    shuffle_buffer_size: 1000
eval_transforms:
  02_sample_frames:
    _target_: ocl_data.transforms.SampleSlices
    n_slices_per_input: 3
    fields: [image, mask, camera_matrix, object_positions]
    dim: 0
    seed: 457834753
    shuffle_buffer_size: 1
