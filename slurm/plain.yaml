# A cluster whose nodes see the environment that quantrun is installed in. docs/slurm.md has every key.
version: 1
partition: gpu
account: my-account
time: "02:00:00"
gpus_per_node: 8
gpu_memory: 80G
cpus_per_node: 32
memory: 512G
environment:
  NCCL_DEBUG: WARN
# Export and verification need no GPU, so they follow in a job of their own.
export:
  partition: cpu
  time: "02:00:00"
  cpus_per_node: 8
  memory: 64G
