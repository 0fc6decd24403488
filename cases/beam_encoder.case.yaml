# The encoder that goes with beam_decoder.case.yaml. Each step is a sentence of another length.
model: {factory: models/translator.py:Translator, method: encode}
inputs:
  tokens: {shape: [1, time], dtype: int64, range: [0, 120]}
  positions: {shape: [1, time], dtype: int64, from: positions}
schedules:
  sentences: {chunks: [9, 1, 30]}
backends:
  onnxruntime:
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
    xfail: {stage: convert, reason: "litert-torch has no layer norm for a dynamic length"}
