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
  # It is skipped unless a run names the device, as `make arm` does.
  onnxruntime-float16:
    use: onnxruntime
    precision: float16
    device: arm
    tolerance:
      output: {snr: 20}
    xfail: "float16 leaves this model 8 dB, and keep_float32 does not reach its spectrum, which lies inside an If"
