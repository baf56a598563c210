# 4-bit weights with the most sensitive linears at 8 bits, and an FP8 KV cache.
# From the repository's root: quantrun run jobs/mixed-precision.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantization:
  algorithm: int4_gptq
  kv_cache: fp8
  ignore: [model.layers.0]
  overrides:
    - match: "*.down_proj"
      bits: 8
data:
  source: demo_corpus
  samples: 10
  seq_len: 256
output: out/mixed-precision
