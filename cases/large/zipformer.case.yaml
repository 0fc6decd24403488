# The streaming Zipformer encoder at full size.
model:
  factory: ../models/zipformer.py:Encoder
  method: streaming_forward
  args: &full_size
    layers: [2, 4, 3, 2, 4]
    width: 384
    attention: 192
    heads: 8
    feed_forward: [1024, 1024, 2048, 2048, 1024]
inputs:
  x: {shape: [1, time, 80]}
state: get_init_state
outputs: [out]
schedules:
  stream: {chunk: 32, right: 7, steps: 50}
backends:
  onnxruntime:
  ncnn:
    model: {factory: ../models/zipformer_ncnn.py:NcnnEncoder, args: *full_size, weights: reference}
    adapter: ../models/zipformer_ncnn.py:PerLayerState
  coreml:
  coreml-mil:
