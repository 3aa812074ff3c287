about: DINOv2 ViT-L from facebookresearch/dinov2, on ImageNet or on a folder of unlabelled images
executor: slurm
slurm:
  cpus_per_gpu: 11  # a rank and its train.num_workers=10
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
  modules: [torchvision, fvcore, omegaconf]
  check: "{recipes}/dinov2_vitl/check.py"
  gpus: 1
  disk: 50G
cwd: "{checkout}"
env:
  PYTHONPATH: "{checkout}"
unset: [SLURM_JOB_ID]  # with it, DINOv2 ignores torchrun's ranks and address
command: >-
  {recipes}/dinov2_vitl/train.py --data {data} --extra {extra} --lr-scale 1.0
  --config-file {config} --output-dir {run_dir}/out
progress: 'Training +\[ *(?P<step>\d+)/(?P<total>\d+)\].* total_loss: (?P<loss>\S+)'
checkpoints:
  patterns: ["{run_dir}/out/model_*.rank_*.pth"]
  pointers: ["{run_dir}/out/last_checkpoint.rank_*"]
remedies:  # the probe applies bf16 and fp32 to FSDP, as only the compute node knows whether its GPU has bf16
  lr_scale: {multiply: [--lr-scale]}
forbid: [plain_attention]  # it would make one dense mask for all crops of a batch
policy:
  ladders:
    nan_loss:  # fp32 comes last: it needs much more memory and time at this size
      # If the NaN returns later, a lower rate only delayed the overflow.
      - {action: rollback, remedies: [bf16], when: [bf16_possible, recurring]}
      - {action: rollback, remedies: [fp32], when: [half_precision, recurring], unless: [bf16_possible]}
      - {action: rollback, remedies: ["lr_scale:0.5"]}
      - {action: rollback, remedies: [bf16], when: [bf16_possible]}
      - {action: rollback, remedies: ["lr_scale:0.5", bf16], when: [bf16_possible]}
      - {action: rollback, remedies: ["lr_scale:0.5", fp32], when: [half_precision]}
      - {action: rollback, remedies: ["lr_scale:0.25", fp32], when: [half_precision], depth: 2}
      - {action: rollback, remedies: ["lr_scale:0.25"], depth: 2}
advice:
  nan_loss: >-
    `(inf)` in a running mean is harmless: KoLeo's epsilon rounds to zero in fp16. A NaN soon after step 1250
    follows the unfreezing of the last layer. Try a lower optim.base_lr, or a longer optim.warmup_epochs or
    optim.freeze_last_layer_epochs, after `--`.
  cuda_oom: >-
    DINOv2 cannot accumulate gradients. Lower train.batch_size_per_gpu after `--`, and add nodes to keep the
    global batch: the learning rate follows its square root.
  attention_kernel: >-
    Start with env.XFORMERS_DISABLED=1, which makes the recipe use torch's own attention.
