# A small model on two ranks. It runs from any folder: quantrun run jobs/demo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantization:
  algorithm: int4_gptq
data:
  source: demo_corpus
  samples: 16
  seq_len: 128
  batch_size: 2
parallel:
  pp: 2
output: out/demo
