about: ClusterFit's training stage from facebookresearch/vissl
vars:
  checkout: null
  images: null
  labels: null
  config: pretrain/clusterfit/clusterfit_resnet_8gpu_imagenet
needs:
  paths:
    checkout: {about: a checkout of github.com/facebookresearch/vissl, holds: [tools/run_distributed_engines.py]}
    images: {about: a .npy list of image files}
    labels: {about: "a .npy list of their clusters, from tools/cluster_features_and_label.py"}
  modules: [torchvision, classy_vision, fairscale, hydra]
  gpus: 1
cwd: "{checkout}"
env:
  PYTHONPATH: "{checkout}"
unset: [SLURM_STEP_NODELIST]  # with it, VISSL ignores node_id
command:  # it spawns its own workers, and resumes from the newest checkpoint by itself
  - python
  - tools/run_distributed_engines.py
  - config={config}
  - node_id={node_rank}
  - config.DATA.TRAIN.DATASET_NAMES=[imagenet1k_filelist]
  - config.DATA.TRAIN.DATA_PATHS=['{images}']
  - config.DATA.TRAIN.LABEL_PATHS=['{labels}']
  - config.CHECKPOINT.DIR='{run_dir}/out'
  - config.DISTRIBUTED.NUM_NODES={nodes}
  - config.DISTRIBUTED.NUM_PROC_PER_NODE={nproc}
  - config.DISTRIBUTED.RUN_ID={master_addr}:{port}
progress: 'Rank: 0; .*iter: (?P<step>\d+);.* loss: (?P<loss>[^;\s]+)'
checkpoints:
  patterns: ["{run_dir}/out/model_*.torch"]
  links: ["{run_dir}/out/checkpoint.torch"]
advice:
  index_out_of_range: >-
    A label is not smaller than the width of the head (config.MODEL.HEAD.PARAMS; 16000 in ClusterFit's config).
    Either vars.labels has more clusters than that, or a feature-extraction config was given to the training
    engine, which then takes each sample's index for its label. ClusterFit has three stages: run with
    engine_name=extract_features, make the labels with tools/cluster_features_and_label.py, then train.
