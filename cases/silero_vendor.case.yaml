# Silero's own TorchScript file against its own ONNX file. The first hides its context and state; the second takes both.
model: {file: pkg://silero_vad/data/silero_vad.jit, reset: reset_states}
inputs:
  audio: {shape: [1, time], file: data/speech.wav, rate: 16000}
  sr: {constant: 16000}
outputs: [speech]
schedules:
  speech: {chunk: 512}
backends:
  onnxruntime: &vendors
    artifact: pkg://silero_vad/data/silero_vad.onnx
    left: 64
    state:
      state: {shape: [2, 1, 128]}
    names: {audio: input, speech: output, next_state: stateN}
  openvino: *vendors
  # The other converters cannot read the vendor's TorchScript, so they get the module of silero_vad.case.yaml.
  ncnn: &rewritten
    model:
      factory: models/silero_vad.py:SileroVad
      weights: pkg://silero_vad/data/silero_vad_16k.safetensors
    ignore: sr
    left: 64
    state:
      h: {shape: [1, 128]}
      c: {shape: [1, 128]}
  coreml: *rewritten
  coreml-mil: *rewritten
  executorch: *rewritten
  litert: *rewritten
  # It is skipped unless a run names the device, as `make arm` does. silero_vad.case.yaml says why `forward` is kept.
  ncnn-float16: {<<: *rewritten, use: ncnn, precision: float16, device: arm, keep_float32: [forward]}
