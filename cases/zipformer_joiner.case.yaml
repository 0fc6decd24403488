# The Zipformer transducer's joiner, at full size, for one hypothesis and for a beam of four.
model: models/zipformer.py:Joiner
inputs:
  encoder_out: {shape: [hypotheses, 384]}
  decoder_out: {shape: [hypotheses, 512]}
outputs: [logits]
schedules:
  greedy: {steps: 5, sizes: {hypotheses: 1}}
  beam: {steps: 5, sizes: {hypotheses: 4}}
backends:
  onnxruntime:
  ncnn:
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert: {direct_lowering: true}
