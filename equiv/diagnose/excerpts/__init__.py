"""An excerpt is a few of a tape's operations as a model of their own, fed with the reference's tensors."""
