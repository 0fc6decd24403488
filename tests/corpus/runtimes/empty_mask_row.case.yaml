# A row with every position masked gives NaN, and in PyTorch zero.
model: ../models.py:BoolMaskAttention
inputs:
  x: {shape: [1, 2, 16, 8]}
  mask: {shape: [1, 1, 16, 16], dtype: bool}
backends: [openvino, litert]
explore: {}
