defaults:
  - _self_
  - dataset: shapes
  - recipe: null
  - encoder: null  # With one, the model reconstructs its features.

seed: 0
output_dir: runs/${hydra:runtime.choices.dataset}
ckpt_path: null

model:
  side: 24  # Images are scaled to this size, which keeps the model fast on a CPU.
  n_slots: 4
  width: 32
  learning_rate: 0.003
  recipe: ${hydra:runtime.choices.recipe}  # If it is a paper's protocol, that gives the scores.

trainer:  # Any argument of Lightning's Trainer can be added with +trainer.NAME=VALUE.
  max_steps: 2000
  max_epochs: -1
  accelerator: auto
  devices: 1
  strategy: auto
  limit_train_batches: null
  limit_val_batches: null
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  num_sanity_val_steps: 0
  enable_model_summary: false

hydra:
  job_logging:
    root: {level: WARNING}
    loggers:
      ocl_data: {level: INFO}
  run:
    dir: ${output_dir}
