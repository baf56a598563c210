"""The job's report: its typed content, the limits on accuracy, and its page."""
