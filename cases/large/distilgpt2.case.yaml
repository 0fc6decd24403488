# distilgpt2 with its trained weights: a prompt, then 32 tokens chosen greedily. Needs the transformers package.
model: ../models/distilgpt2.py:DistilGpt2
inputs:
  # "The history of the city began in 1850, when"
  tokens: {shape: [1, time], dtype: int64, values: [[464, 2106, 286, 262, 1748, 2540, 287, 35745, 11, 618]]}
  positions: {shape: [1, time], dtype: int64, from: positions}
  mask: {shape: [1, seen], dtype: int64, constant: 1}
state: empty_cache
outputs: [logits]
host: ../models/distilgpt2.py:greedy
schedules:
  greedy: {first: 10, chunk: 1, steps: 33}
whole: true
backends:
  onnxruntime:
  ncnn:
    xfail: {stage: load, reason: "ncnn has no layer for the arange and the comparison that make the causal mask"}
  coreml:
  coreml-mil:
