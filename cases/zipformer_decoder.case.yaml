# The Zipformer transducer's stateless decoder, at full size.
model: models/zipformer.py:Decoder
inputs:
  tokens: {shape: [1, 2], dtype: int64, range: [0, 500]}
outputs: [decoder_out]
schedules:
  tokens: {steps: 10}
backends: [onnxruntime, ncnn, coreml, coreml-mil, openvino, executorch, litert]
