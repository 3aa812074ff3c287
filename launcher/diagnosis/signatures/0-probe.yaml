# What the probe prints when it ends a rank over a remedy that it cannot confirm.
- name: memory-remedy-refused
  library: launcher
  class: cuda_oom
  match: '\[launch\] rank \d+ stops at step \d+: (smaller micro-batches|recomputed activations) would change the experiment'
