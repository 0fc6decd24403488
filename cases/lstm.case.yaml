# A two-layer LSTM, on even chunks and on chunks of any size.
model: models/lstm.py:StreamingLstm
inputs:
  x: {shape: [1, time, 80]}
state:
  h: {shape: [2, 1, 64]}
  c: {shape: [2, 1, 64]}
outputs: [y]
schedules:
  steady: {chunk: 16, steps: 20}
  ragged: {chunks: [16, 1, 7, 32]}
whole: true
backends:
  # The dynamo exporter freezes the length of an LSTM's output.
  onnxruntime: {exporter: torchscript}
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch: &exported
    xfail: {stage: convert, reason: "torch.export unrolls an LSTM, so its length cannot be dynamic"}
  litert: *exported
