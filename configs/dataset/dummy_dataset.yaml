# Random data. Set `batch_size`, and add entries to `data_shapes` and `data_types`.
# Recipes: none
_target_: ocl_data.datasets.DummyDataModule
_convert_: all

data_shapes: {}
data_types: {}
batch_size: null
eval_batch_size: null
train_transforms: {}
eval_transforms: {}
train_size: null
val_size: null
test_size: null
num_workers: null
image_size: null
mask_size: null
