about: YOLO-NAS detection from Deci-AI/super-gradients, installed for the trainer's interpreter
vars:
  data: null
  size: s  # s, m or l
  batch: 32  # per GPU
  start: torchrun  # or python, on one node: multi_gpu and num_gpus then take effect, and it can run on a CPU
needs:
  paths:
    data: {about: a data set in COCO's layout, holds: ["annotations/*.json"]}
  modules: [super_gradients]
  gpus: 1
env:
  UPLOAD_LOGS: "FALSE"
command:
  - "{start}"
  - -m
  - super_gradients.train_from_recipe
  - --config-name=coco2017_yolo_nas_s
  - architecture=yolo_nas_{size}
  - arch_params=yolo_nas_{size}_arch_params
  - num_gpus={nproc}
  - batch_size={batch}
  - training_hyperparams.batch_accumulate=1
  - ckpt_root_dir='{run_dir}'
  - experiment_name=out
  - dataset_params.train_dataset_params.data_dir='{data}'
  - dataset_params.val_dataset_params.data_dir='{data}'
resume_args: ["training_hyperparams.resume_path='{checkpoint}'"]  # each attempt opens a new RUN_ folder
progress: 'Train epoch (?P<step>\d+):.*/loss=(?P<loss>[^,\]\s]+)'
checkpoints:
  patterns: ["{run_dir}/out/RUN_*/ckpt_latest.pth", "{run_dir}/out/RUN_*/ckpt_epoch_*.pth"]
remedies:
  ddp: {args: [multi_gpu=DDP]}
  fp32: {args: [training_hyperparams.mixed_precision=False]}
  micro_batch: {multiply: [batch_size], divide: [training_hyperparams.batch_accumulate]}
advice:
  data_parallel: >-
    YOLO-NAS returns a list of plain integers, its anchor counts, which DataParallel cannot gather. Use
    multi_gpu=DDP, or torchrun, under which super-gradients always uses DDP.
