"""The output folder, and the files that a job keeps in it."""
