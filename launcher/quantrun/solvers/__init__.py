"""Pure functions from weights and statistics to codes and scales. No ranks, families or files."""
