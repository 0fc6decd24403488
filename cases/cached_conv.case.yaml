# Causal convolutions with cached left context. Some chunks are shorter than the caches.
model: models/cached_conv.py:CachedConv
inputs:
  x: {shape: [1, 16, time]}
state:
  near_cache: {shape: [1, 16, 2]}
  far_cache: {shape: [1, 32, 8]}
outputs: [y]
schedules:
  steady: {chunk: 16, steps: 10}
  ragged: {chunks: [16, 1, 1, 7, 32, 2, 9]}
whole: true
backends:
  onnxruntime:
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
    xfail: {stage: convert, reason: "litert-torch has no ReLU for a dynamic length"}
