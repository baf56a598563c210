"""Jobs on a Slurm cluster, from a login node: submitting, asking after and cancelling them."""
