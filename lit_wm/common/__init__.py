"""Error, file, seed and import utilities. This package does not import PyTorch."""
