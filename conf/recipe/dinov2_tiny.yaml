about: A toy DINOv2 that runs anywhere and overflows in fp16 on purpose
command: ["{recipes}/dinov2_tiny/train.py", --out, "{run_dir}/out", --data, "{data}", --steps, "{steps}"]
vars:
  data: digits  # or a folder of images, which needs Pillow
  steps: 200
progress: 'step (?P<step>\d+)/(?P<total>\d+) +loss (?P<loss>\S+)'
# No remedy is mapped to a flag, so the probe applies each one, as it would for any script.
