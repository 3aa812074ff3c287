# Alarming text that never ends a run. Files are read in name order, and the first signature that fits wins.
# docs/reference/classes.md explains the fields.
- name: polling-timeout
  library: Python
  role: noise
  type: '^(_?queue\.)?Empty$|^GeneratorExit$'
- name: clean-exit
  library: Python
  role: noise
  type: '^SystemExit$'
  match: 'SystemExit(: (0|None))?\s*$'
- name: finalizer
  library: Python
  role: noise
  within: 'in (__del__|_run_finalizers|_exitfunc)\b|multiprocessing/resource_(tracker|sharer)\.py'
- name: logging-error
  library: Python
  role: noise
  within: 'logging/_*init_*\.py in emit'
  type: '(Type|Value|OS|UnicodeEncode)Error$'
- name: tracker-thread
  library: wandb
  role: noise
  within: '(threading\.py in (_bootstrap_inner|run):.*\n.*/(wandb/(sdk|filesync|vendor)|tqdm|comet_ml|mlflow|neptune)|^\n.*/wandb/sdk/internal)/'
- name: shell-profile
  library: conda, environment modules
  role: noise
  match: 'CommandNotFoundError|Conda\w*Error|EnvironmentNameNotFound|(conda|mamba|activate): error: '
- name: all-finite
  library: any trainer
  role: noise
  match: '(?i)\bno nans? (detected|encountered|found)'
- name: cudnn-plan
  library: torch
  role: noise
  match: 'Plan failed with'
- name: tensorflow-plugin
  library: TensorFlow
  role: noise
  match: 'Unable to register cu\w+ factory|failed call to cuInit|Could not load dynamic library'
- name: optional-extension
  library: torchvision, DeepSpeed
  role: noise
  match: 'Failed to load image Python extension|async_io.*(requires|please install)|compiler_compat/ld: '
- name: ucx-diagnostics
  library: UCX
  role: noise
  match: '\bUCX +(DIAG|INFO|DEBUG|TRACE|REQ|DATA|ASYNC|FUNC|POLL) '
- name: ipv6-fallback
  library: torch.distributed
  role: noise
  match: 'errno: 97 - Address family not supported'
