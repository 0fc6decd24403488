# The streaming Sortformer's pre-encoder. Host code keeps the FIFO and the speaker cache between calls.
model: models/sortformer.py:PreEncoder
inputs:
  chunk: {shape: [1, time, 128]}
  chunk_lengths: {shape: [1], dtype: int32, from: length}
  spkcache: {shape: [1, 188, 512], constant: 0}
  spkcache_lengths: {shape: [1], dtype: int32, constant: 0}
  fifo: {shape: [1, 40, 512], constant: 0}
  fifo_lengths: {shape: [1], dtype: int32, constant: 0}
outputs: [pre_encoder_embs, pre_encoder_lengths, chunk_embs_in, chunk_lens_in]
host: models/sortformer.py:update_caches
schedules:
  # 42 steps. Step 38 is the first to see a compressed cache, and the last two windows are clipped.
  stream: {chunk: 48, left: 8, right: 56, edge: clip, tail: pad, frames: 1989}
backends:
  onnxruntime:
  ncnn:
    xfail: {stage: load, reason: "ncnn has no layer for gather, which packs the rows, nor for comparing with a length"}
  coreml:
  coreml-mil:
  openvino:
  executorch:
  litert:
