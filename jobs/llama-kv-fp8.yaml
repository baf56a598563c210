# Scales for an FP8 KV cache. The weights stay as they are.
model: meta-llama/Llama-3.1-8B-Instruct
quantization: kv_fp8
data: ultrachat
output: out/llama-kv-fp8
