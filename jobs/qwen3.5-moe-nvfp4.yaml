# NVFP4 routed experts. Attention, the gated delta nets and the shared experts are in FP8, and so is the KV cache.
model: Qwen/Qwen3.5-397B-A17B
quantization:
  algorithm: nvfp4
  non_experts: fp8
  kv_cache: fp8
data:
  mix: [flickr30k, ultrachat]
output:
  dir: out/qwen3.5-moe-nvfp4
  engine: vllm
