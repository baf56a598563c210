"""Starting or joining ranks, and reporting how they ended. Imports torch only once a job has passed its checks."""
