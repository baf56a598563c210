"""The calibration loop: load a window of layers, collect and merge statistics, solve, and write the journal."""
