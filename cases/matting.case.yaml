# A recurrent video model, called as its authors call it: the three states start as None.
model: models/matting.py:Matting
inputs:
  frame: {shape: [1, 3, 16, 24], range: [0, 1]}
state: {r1: null, r2: null, r3: null}
outputs: [foreground, alpha]
schedules:
  clip: {steps: 6}
backends:
  onnxruntime: {exporter: torchscript}
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
