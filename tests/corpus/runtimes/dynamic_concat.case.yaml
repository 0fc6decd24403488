# On LiteRT, joining a tensor of dynamic length to another gives only the other's length.
model: ../models.py:GrowingCache
inputs:
  x: {shape: [1, 2, 4]}
state:
  cache: {shape: [1, 2, 4]}
schedules:
  stream: {steps: 6}
backends: [litert]
