# Instructions are short, so they are packed into full samples after the chat template.
model: meta-llama/Llama-3.1-8B-Instruct
quantization: int4_gptq
data:
  source: yahma/alpaca-cleaned
  shape: alpaca
  packing: true
output: out/gptq-alpaca
