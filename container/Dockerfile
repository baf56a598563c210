# An image for Pyxis and Apptainer. It has never been built. docs/installing.md has the commands.
# torch's wheels bring CUDA and NCCL, so the node supplies only its driver.
FROM python:3.12-slim

# Triton compiles the kernels on first use. NCCL needs the other three for InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY launcher /src/launcher
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[vision]" && rm -r /src

# Enroot and Docker pass the GPUs in only if the image asks for them.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Apptainer mounts the user's home, whose packages must not replace these.
ENV PYTHONNOUSERSITE=1
