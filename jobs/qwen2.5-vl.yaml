# Three checkpoints from one pass over the images. Both 4-bit ones have zero points.
model: Qwen/Qwen2.5-VL-7B-Instruct
quantization:
  algorithm: [int4_gptq, int4_awq, fp8]
  symmetric: false
data: flickr30k
output: out/qwen2.5-vl
