"""A tape is one step of a model as the list of PyTorch calls that it made, each with its source line."""
