# A small model on two ranks. From the repository's root: quantrun run jobs/demo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantization:
  algorithm: int4_gptq
data:
  source: jobs/demo-corpus.txt
  samples: 10
  seq_len: 256
  batch_size: 2
parallel:
  pp: 2
output: out/demo
