# Quantisation to 8 bits is no rounding noise, so the artifact's outputs get budgets. Its cache stays calibrated.
model: models/quantized.py:FrameClassifier
inputs:
  x: {shape: [1, 20, time]}
state:
  cache: {shape: [1, 20, 4]}
outputs: [logits, activity]
schedules:
  stream: {chunk: 16, steps: 20}
backends:
  int8:
    use: onnxruntime
    artifact: models/quantized.onnx
    xfail: {reason: One scale per tensor rounds quiet frames beside loud ones to zero, schedules: explore}
    tolerance:
      logits: {snr: 32, cosine: 0.9995, argmax: true, tie: 0.02}
      activity: {atol: 0.004, outliers: 0.1, threshold: 0.5, tie: 0.005}
