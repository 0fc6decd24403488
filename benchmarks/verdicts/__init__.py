"""False alarms and misses of the calibrated tolerance and of constant ones. Run `python -m benchmarks.verdicts`."""
