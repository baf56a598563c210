# quantrun submit jobs/llama-70b-trtllm.yaml --cluster slurm/plain.yaml --nodes 2
# The planner chooses the layout. modelopt is for today's TensorRT-LLM, and trtllm for its engines up to 1.2.
model: meta-llama/Llama-3.3-70B-Instruct
quantization:
  algorithm: fp8
  kv_cache: fp8
data: cnn_dailymail
output:
  dir: out/llama-70b
  formats: [modelopt, trtllm]
  inference_tp: 4
