# A cluster with Pyxis and Enroot. The image must have quantrun installed. docs/slurm.md has every key.
version: 1
partition: batch
account: my-account
time: "04:00:00"
gpus_per_node: 8
gpu_memory: 80G
cpus_per_node: 64
memory: 1000G
sbatch:
  - --exclusive
container:
  runtime: pyxis
  image: /lustre/images/quantrun.sqsh
  mounts:
    - /lustre
environment:
  HF_HOME: /lustre/cache/huggingface
