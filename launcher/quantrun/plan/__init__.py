"""Everything that is decided before a weight is loaded. Imports no torch."""
