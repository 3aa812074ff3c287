about: DINOv2 ViT-L from facebookresearch/dinov2, on ImageNet or on a folder of unlabelled images
executor: slurm
vars:
  checkout: null
  data: null
  extra: ""
  config: dinov2/configs/train/vitl16_short.yaml
needs:
  paths:
    checkout: {about: a checkout of github.com/facebookresearch/dinov2, holds: [dinov2/train/train.py]}
    data: {about: "a folder of images at any depth, or ImageNet's root (with vars.extra)"}
    extra: {about: the folder of ImageNet's prebuilt indexes, holds: ["*.npy"]}
  modules: [torchvision, xformers, fvcore, omegaconf]
  gpus: 1
  disk: 50G
cwd: "{checkout}"
env:
  PYTHONPATH: "{checkout}"
unset: [SLURM_JOB_ID]  # with it, every rank of a node believes that it is rank 0
command: >-
  {recipes}/dinov2_vitl/train.py --data {data} --extra {extra} --lr-scale 1.0
  --config-file {config} --output-dir {run_dir}/out
progress: 'Training +\[ *(?P<step>\d+)/(?P<total>\d+)\].* total_loss: (?P<loss>\S+)'
checkpoints:
  patterns: ["{run_dir}/out/model_*.rank_*.pth"]
  pointers: ["{run_dir}/out/last_checkpoint.rank_*"]
remedies:
  lr_scale: {multiply: [--lr-scale]}
  fp32:  # FSDP sets the precision here, not autocast
    args:
      - compute_precision.student.backbone.mixed_precision.param_dtype=fp32
      - compute_precision.student.backbone.mixed_precision.reduce_dtype=fp32
      - compute_precision.student.dino_head.mixed_precision.param_dtype=fp32
      - compute_precision.student.ibot_head.mixed_precision.param_dtype=fp32
      - compute_precision.teacher.backbone.mixed_precision.param_dtype=fp32
      - compute_precision.teacher.dino_head.mixed_precision.param_dtype=fp32
      - compute_precision.teacher.ibot_head.mixed_precision.param_dtype=fp32
forbid: [plain_attention]  # its nested tensors need xformers
policy:
  ladders:
    nan_loss:  # fp32 comes second: it needs much more memory and time at this size
      - {action: rollback, remedies: ["lr_scale:0.5"]}
      - {action: rollback, remedies: ["lr_scale:0.5", fp32]}
      - {action: rollback, remedies: ["lr_scale:0.25", fp32], depth: 2}
advice:
  nan_loss: >-
    `(inf)` in a running mean is harmless: KoLeo's epsilon rounds to zero in fp16. A NaN soon after step 1250
    follows the unfreezing of the last layer. Try a lower optim.base_lr, or a longer optim.warmup_epochs or
    optim.freeze_last_layer_epochs, after `--`.
  cuda_oom: >-
    DINOv2 cannot accumulate gradients. Lower train.batch_size_per_gpu after `--`, and add nodes to keep the
    global batch: the learning rate follows its square root.
