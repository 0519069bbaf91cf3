# What `ocl-data convert` made of your own files. Set `path` to the folder that it wrote.
# Recipes: basic_image, basic_ids, basic_id_map, basic_episodes
defaults:
  - base
  - _self_
