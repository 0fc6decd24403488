# A TDNN-LSTM whose recurrence reads frame t-3 and whose output lags by 5 frames.
model: models/tdnn_lstm.py:TdnnLstm
inputs:
  x: {shape: [1, time, 40]}
state: initial_state
outputs: [log_probs]
schedules:
  # The first call is longer by the delay.
  steady: {first: 13, chunk: 8, left: 2, right: 2, edge: repeat, frames: 80, tail: short}
  ragged: {chunks: [14, 1, 2, 7, 3, 10, 1, 5], left: 2, right: 2, edge: repeat, frames: 43}
whole: {method: offline, delay: 5}
backends:
  onnxruntime:
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
    xfail: {stage: convert, reason: "litert-torch has no ReLU for a dynamic length"}
