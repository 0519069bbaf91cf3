# @package dataset
# The last step of a paper's evaluation. A recipe that inherits it sets `protocol: null`.
eval_transforms:
  protocol:
    _target_: ocl_data.transforms.Map
    batch_transform: false
    fields: []
    transform:
      _target_: ocl_data.config.protocols.name_protocol
      _recursive_: false
      values:
        protocol: ???
