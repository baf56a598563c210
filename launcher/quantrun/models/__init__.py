"""The source model as data: its family, shapes, files and weights."""
