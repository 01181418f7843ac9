"""What every other folder uses: errors, checks on arguments, streams, layouts and tables."""
