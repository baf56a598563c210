"""One rank's whole run: prepare, calibrate, export, report."""
