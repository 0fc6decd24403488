# No PyTorch source: Silero's ONNX file is the reference, and ONNX Runtime's optimised form of it is checked.
model: {file: pkg://silero_vad/data/silero_vad.onnx}
inputs:
  input: {shape: [1, time], file: data/speech.wav, rate: 16000}
  sr: {constant: 16000}
state:
  state: {shape: [2, 1, 128]}
outputs: [output]
schedules:
  speech: {chunk: 512, left: 64}
backends:
  onnxruntime: {optimization: all}
  openvino:
