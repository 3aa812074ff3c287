about: ODISE panoptic segmentation from NVlabs/ODISE
vars:
  checkout: null
  data: null
  config: configs/Panoptic/odise_label_coco_50e.py
  ref: 32  # the number of GPUs that the config's batch, rate and schedule are meant for
needs:
  paths:
    checkout: {about: a checkout of github.com/NVlabs/ODISE, holds: [tools/train_net.py]}
    data: {about: detectron2's folder of data sets, holds: [coco]}
  modules: [detectron2, mask2former, ldm, open_clip]
  check: "{recipes}/odise/check.py"
  gpus: 1
cwd: "{checkout}"
env:
  PYTHONPATH: "{checkout}"
  DETECTRON2_DATASETS: "{data}"
# The script spawns its own workers. With --resume and no checkpoint yet, it starts from the beginning.
command: >-
  python tools/train_net.py --config-file {config} --ref {ref} --amp --output {run_dir} --tag out --resume
  --num-gpus {nproc} --num-machines {nodes} --machine-rank {node_rank} --dist-url tcp://{master_addr}:{port}
progress: 'iter: (?P<step>\d+)/(?P<total>\d+).* total_loss: (?P<loss>\S+)'
checkpoints:
  patterns: ["{run_dir}/out/model_[0-9]*.pth", "{run_dir}/out/model_final.pth"]
  pointers: ["{run_dir}/out/last_checkpoint"]
# The probe applies all other remedies, because ODISE's own flags will not do: a resumed run ignores
# optimizer.lr; no flag turns xformers off; and a checkpoint saved without train.amp.enabled cannot be resumed
# with it, so fp32 could never be switched off again.
remedies:
  find_unused_parameters: {args: [train.ddp.find_unused_parameters=True]}
  "find_unused_parameters:false": {args: [train.ddp.find_unused_parameters=False]}
advice:
  attention_kernel: >-
    The backward pass of xformers 0.0.16 fails on RTX 3090-class GPUs for heads wider than 64, and Stable
    Diffusion's code uses xformers whenever it can be imported. Install xformers 0.0.17 or later, or start
    with apply=[plain_attention], which needs more memory.
