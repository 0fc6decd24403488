# Silero VAD with its trained weights. Noise never scores as speech, so the input is a recording.
model:
  factory: models/silero_vad.py:SileroVad
  weights: pkg://silero_vad/data/silero_vad_16k.safetensors
inputs:
  audio: {shape: [1, time], file: data/speech.wav, rate: 16000}
state:
  h: {shape: [1, 128]}
  c: {shape: [1, 128]}
outputs: [speech]
schedules:
  speech: {chunk: 512, left: 64}
  # The cell state keeps growing in silence, and rounding errors with it.
  silence: {chunk: 512, left: 64, steps: 100, inputs: {audio: {constant: 0}}}
backends:
  onnxruntime:
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
  # These two are skipped unless a run names the device, as `make arm` does. Wholly in float16, the model is too
  # sensitive to judge, and its decision flips. The magnitude of the spectrum, in `forward`, loses most.
  onnxruntime-float16: &on_arm {use: onnxruntime, precision: float16, device: arm, keep_float32: [forward, "conv?"]}
  ncnn-float16: {<<: *on_arm, use: ncnn}
