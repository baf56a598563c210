# NVFP4 routed experts. Nearly all other weights keep the release's block FP8.
model: deepseek-ai/DeepSeek-V3.1
quantization:
  algorithm: nvfp4
  non_experts: source
data: ultrachat
parallel:
  tp: 8
output:
  dir: out/deepseek-v3-nvfp4
  engine: vllm
