# LiteRT has no transposed convolution with groups. ExecuTorch fails as it folds the batch norm into one.
model: ../models.py:DeconvNorm
inputs:
  x: {shape: [1, 16, 1, 33]}
backends: [executorch, litert]
