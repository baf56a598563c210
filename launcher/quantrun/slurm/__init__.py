"""Running jobs on a Slurm cluster from a login node: submitting them, showing their status and cancelling them."""
