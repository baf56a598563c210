# A cluster with Apptainer. The image must have quantrun installed. docs/slurm.md has every key.
version: 1
partition: gpu
qos: normal
time: "04:00:00"
gpus_per_node: 4
gpu_memory: 40G
cpus_per_node: 32
memory: 240G
setup:
  - module load apptainer
container:
  runtime: apptainer
  image: /project/images/quantrun.sif
  mounts:
    - /project:/project:ro
    - /scratch
