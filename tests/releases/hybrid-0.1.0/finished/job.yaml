# The resolved job. quantrun wrote this file, and rewrites it on each run in this folder.
version: 1
model:
  source: /release/model
  revision: null
  subfolder: null
  cache_dir: null
  offline: false
  trust_remote_code: false
  dtype: float32
  tokenizer: null
  legacy_ckpt: false
quantization:
  scheme: null
  method: null
  bits: null
  symmetric: null
  group_size: null
  scale_search: null
  damping: null
  activation_order: null
  alpha: null
  algorithm:
  - fp8_dynamic
  kv_cache: null
  ignore: []
  overrides: []
  propagate: false
data:
  source: null
  config: null
  split: null
  revision: null
  shape: null
  column: null
  image_column: null
  prompt: null
  encoding: null
  packing: null
  mix: []
  samples: 512
  seq_len: 64
  batch_size: 4
  seed: 0
  max_unusable: 0.1
  download_seconds: 20.0
  image_cache: null
evaluation:
  source: null
  config: null
  split: null
  revision: null
  shape: null
  column: null
  image_column: null
  prompt: null
  encoding: null
  packing: null
  enabled: null
  samples: null
  max_kl: null
  max_perplexity_increase: null
tune:
  enabled: false
  target_bits: null
  trials: 8
  wider: null
  tolerable_loss: null
parallel:
  tp: null
  pp: null
  dp: null
  first_stage_layers: null
  last_stage_layers: null
  timeout_minutes: 60.0
engine:
  device: auto
  compute_dtype: auto
  window: null
  boundary_memory: null
  spill_dir: null
  save_every: 10m
output:
  dir: /release/finished
  formats:
  - hf
  inference_tp: 1
  inference_pp: 1
  decoder_type: null
  legacy_kv_scale: false
  nemo_tp: null
  checkpoint_dir: null
  generate_sample: false
  prompt: null
  verify: true
  export: true
  shard_size: 5000000000
  overwrite: false
