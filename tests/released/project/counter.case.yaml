model: counter.py:Counter
inputs:
  token: {shape: [1], dtype: int64, constant: 2}
state:
  level: {shape: [1, 6]}
outputs: [scores]
host: counter.py:choose
schedules:
  short: {steps: 4}
backends:
  half: {use: torch, precision: float16}
  louder: {use: torch, model: {factory: counter.py:Counter, args: [1.01]}}
