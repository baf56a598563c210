"""Checkpoint writers. They stream from the journal and the source, and need no GPU."""
