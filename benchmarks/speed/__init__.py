"""Each speed target beside its yardstick. On a quiet machine, run: python -m benchmarks.speed [NAME...]"""
