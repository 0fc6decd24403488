# A batch norm is folded wrongly into a transposed convolution that has groups.
model: ../models.py:DeconvNorm
inputs:
  x: {shape: [1, 16, 1, 33]}
backends: [coreml-mil]
