# The streaming Zipformer encoder with its 35 states. large/zipformer.case.yaml has it at full size.
model: {factory: models/zipformer.py:Encoder, method: streaming_forward}
inputs:
  x: {shape: [1, time, 80]}
state: get_init_state
outputs: [out]
schedules:
  # The slowest stack takes 15 steps to fill its convolution caches.
  stream: {chunk: 32, right: 7, steps: 18}
backends:
  onnxruntime:
  ncnn:
    model: {factory: models/zipformer_ncnn.py:NcnnEncoder, weights: reference}
    adapter: models/zipformer_ncnn.py:PerLayerState
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
