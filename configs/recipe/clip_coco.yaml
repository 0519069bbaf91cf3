# @package dataset
# CLIP fine-tuning on one caption per image, for the coco datasets.
defaults:
  - parts/imagenet@train_transforms.03b_preprocessing
  - parts/imagenet@eval_transforms.03b_preprocessing
  - _self_

image_size: 224
train_transforms:
  01_sample_caption: &sample
    _target_: ocl_data.transforms.SimpleTransform
    batch_transform: false
    transforms:
      caption: {_target_: ocl_data.preprocessing.RandomSample}
  02_keep_caption: &keep
    _target_: ocl_data.transforms.DuplicateFields
    batch_transform: false
    mapping: {caption: caption_str}
  03b_preprocessing:
    transforms:
      caption: &tokenize {_target_: ocl_data.preprocessing.TokenizeText}
      image:
        crop: random_resized
        scale: [0.9, 1.0]
        mean: &mean [0.48145466, 0.4578275, 0.40821073]
        std: &std [0.26862954, 0.26130258, 0.27577711]
eval_transforms:
  01_sample_caption: *sample
  02_keep_caption: *keep
  03b_preprocessing:
    transforms:
      caption: *tokenize
      image: {crop: center, mean: *mean, std: *std}
