"""The job: its typed settings, and the files that hold them."""
