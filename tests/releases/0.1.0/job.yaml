version: 1
model: /release/model
quantization: {algorithm: [int4_awq, fp8], kv_cache: fp8}
data: {source: /release/data.jsonl, samples: 4, seq_len: 24}
evaluation: {samples: 2}
engine: {device: cpu, window: 1}
output: /release/stopped
