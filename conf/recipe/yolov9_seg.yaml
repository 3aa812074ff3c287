about: YOLOv9 instance segmentation from WongKinYiu/yolov9
vars:
  checkout: null
  data: null
  model: models/segment/gelan-c-seg.yaml
  hyp: data/hyps/hyp.scratch-high.yaml
  start: torchrun  # or python: one process, the only way on a CPU
needs:
  paths:
    checkout: {about: a checkout of github.com/WongKinYiu/yolov9, holds: [segment/train.py]}
    data: {about: the data set's YAML file}
  modules: [torchvision, cv2, pandas, seaborn, IPython, pkg_resources]  # the last needs setuptools<81
  gpus: 1
cwd: "{checkout}"
env:
  TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD: 1  # its checkpoints are pickled models, and even a clean run loads one
command: >-
  {start} segment/train.py --data {data} --cfg {model} --hyp {hyp} --weights ''
  --project {run_dir} --name out --exist-ok
resume_args: --resume {checkpoint}
progress: '(?P<step>\d+)/(?P<total>\d+) +[\d.]+G +\S+ +\S+ +(?P<loss>\S+)'  # epochs, and the class loss
checkpoints:
  patterns: ["{run_dir}/out/weights/last.pt", "{run_dir}/out/weights/epoch*.pt"]
# No remedy is mapped: there is no flag for the rate, AMP or DDP, and --resume discards all other flags.
advice:
  ddp_unused_parameters: >-
    In YOLOv9 this is usually a symptom. When the outputs are NaN, or a batch has no labels, no anchor matches,
    the mask loss is skipped and the mask branch gets no gradient. Look for nan in the cls_loss column.
  nan_loss: >-
    YOLOv9 always trains in fp16 on CUDA. Start with apply=[fp32], or lower lr0 in the file that vars.hyp names.
