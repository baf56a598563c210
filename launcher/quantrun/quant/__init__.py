"""Number formats, algorithms and solvers: tensors in, tensors out. They know no rank, model or file."""
