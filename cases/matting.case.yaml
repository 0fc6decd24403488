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
  # These two are skipped unless a run names the device, as `make arm` does.
  ncnn-float16:
    use: ncnn
    precision: float16
    device: arm
    xfail: "ncnn's 3x3 convolution by Winograd's method loses more in float16 than rounding explains"
  ncnn-float16-direct: {use: ncnn, precision: float16, device: arm, options: {use_winograd_convolution: false}}
