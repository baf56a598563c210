# 4-bit GPTQ for the routed experts, for GPUs without FP4. All other linears are in FP8.
model: zai-org/GLM-4.6
quantization:
  algorithm: int4_gptq
  non_experts: fp8_dynamic
data: ultrachat
output:
  dir: out/glm-4-moe-int4
  engine: vllm
