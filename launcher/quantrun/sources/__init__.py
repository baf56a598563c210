"""Finding a model and reading its files. Only `weights` and `nemo.chunks` import torch."""
