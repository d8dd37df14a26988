"""Online corrections under drift: python -m benchmarks.drift [--mobile FILE]"""
