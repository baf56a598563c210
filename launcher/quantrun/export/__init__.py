"""Publishing checkpoints from the journal: staged, verified, described, and then renamed into place."""
