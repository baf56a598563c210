"""Finding a model and reading its files. Only `weights` imports torch."""
