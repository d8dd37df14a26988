"""The estimator: its networks, how they are fitted, and their export. Needs PyTorch."""
