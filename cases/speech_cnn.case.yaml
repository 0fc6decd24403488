# A speech CNN known only as a TorchScript file. It embeds the last 76 frames, every 8 frames.
model: models/speech_cnn.pt
inputs:
  mel: {shape: [1, time, 32, 1]}
outputs: [embedding]
schedules:
  sliding: {chunk: 8, left: 68, steps: 14}
backends:
  # The dynamo exporter does not take TorchScript.
  onnxruntime: {exporter: torchscript}
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch: &exported
    xfail: {stage: convert, reason: "torch.export cannot read TorchScript"}
  litert: *exported
