"""Online corrections under drift: python -m benchmarks.drift --help"""
