# What the run needs from outside: software, devices, downloads, checkpoints and data.
- name: wrong-gpu-build
  library: CUDA, ROCm
  class: environment
  match: 'no kernel image is available|(CUDA|HIP) error: invalid device function|hipErrorNoBinaryForGpu|PTX was compiled with an unsupported toolchain|CUBLAS_STATUS_ARCH_MISMATCH'
  advice: torch or an extension was not built for this GPU. Install a build that lists its architecture.
- name: driver
  library: CUDA, NVML
  class: environment
  match: 'Driver/library version mismatch|driver version is insufficient|NVIDIA driver on your system is too old|Found no NVIDIA driver|unsupported display driver|forward compatibility was attempted|system not yet initialized|CUDA (driver initialization failed|unknown error)|Unexpected error from cudaGetDeviceCount'
  explains: [network, cuda_error]
  facts: [no_device]
  advice: The GPU driver is missing, too old for this torch, or was upgraded without a reboot. Check nvidia-smi.
- name: busy-gpu
  library: CUDA
  class: environment
  match: 'CUDA-capable device(s are|\(s\) is/are) busy or unavailable|cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE'
  explains: [network, cuda_error]
  facts: [no_device]
  advice: >-
    The GPU takes no new process: another one holds it in exclusive mode, or it needs a reset. Check nvidia-smi,
    and that each rank uses only its own GPU.
- name: missing-gpu
  library: torch, Lightning
  class: environment
  match: 'invalid device ordinal|No (CUDA|HIP) GPUs are available|not compiled with CUDA enabled|no CUDA-capable device|only supported with GPUs, no GPUs found|deserialize object on (a )?CUDA device|Invalid device id|No supported gpu backend found|But your machine only has|doesn.t have NCCL built in|has no attribute ._cuda_setDevice|device >= 0 && device < num_gpus'
  facts: [no_device]
  advice: The run asks for a GPU that it cannot see. Compare the number of ranks with nvidia-smi and CUDA_VISIBLE_DEVICES.
- name: shared-gpu
  library: NCCL
  class: user_error
  match: 'Duplicate GPU detected|Multiple Ranks are using the same GPU'
  explains: [network, cuda_error]
  advice: Two ranks use one GPU. Call torch.cuda.set_device(LOCAL_RANK) first, and start no more ranks than there are GPUs.
- name: nccl-setup
  library: NCCL, gloo
  class: environment
  match: 'Failed to initialize any NET plugin|no socket interface found|Unable to find address for: '
  explains: [network]
  advice: No usable network interface was found. Check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and NCCL_NET.
- name: missing-module
  library: Python
  class: environment
  type: '(Import|ModuleNotFound|PackageNotFound)Error$|DistributionNotFound$|VersionConflict$'
  advice: A module is missing, or is of another version than the code expects. Check the interpreter and its packages.
- name: missing-program
  library: the shell, Python, cuDNN
  class: environment
  match: 'python[\d.]*: (No module named|command not found)|(torchrun|deepspeed|accelerate): command not found|python\S*: (error while loading shared libraries|symbol lookup error)|Could not (load|locate) (library |symbol )?(lib)?cudnn|Unable to load any of .libcudnn'
- name: kernel-compiler
  library: Triton, TorchInductor, NVRTC
  class: environment
  type: '.'
  match: 'PassManager::run failed|CppCompileError|InvalidCxxCompiler|No working C\+\+ compiler|Failed to find C compiler|OutOfResources|out of resource: shared memory|ptxas (fatal|error)|PTXAS error|nvrtc: error|Cannot find a working triton|too old to be supported by the triton|Command .\[.\S*(gcc|cc|ninja|nvcc).,'
  advice: A kernel could not be compiled for this machine. Match Triton and the compiler to this torch, or turn torch.compile off.
- name: broken-install
  library: Python, torch, NumPy, DeepSpeed
  class: environment
  type: '.'
  match: 'Numpy is not available|numpy\.dtype size changed|undefined symbol: |\.so[\d.]*: (file too short|invalid ELF header|version .\S+ not found)|cannot open shared object file|GLIBC(XX)?_[\d.]+. not found|Error building extension|Ninja is required|CUDA_HOME (does not exist|environment variable is not set)|CUDAMismatchException|compiled with different CUDA|operator torchvision::\w+ does not exist|Couldn.t load custom C\+\+ ops|cuDNN version incompatibility|CUDA Setup failed|[Nn]ot compiled with (GPU|CUDA) support|(?i:mmcv)==\S+ is used but incompatible|module .(torch|numpy|PIL|distutils)[\w.]*. has no attribute'
  advice: The installed packages do not fit together. Install versions built for one torch, CUDA and NumPy.
- name: wrong-arguments
  library: argparse, Hydra, Python
  class: user_error
  match: '\S: error: (unrecognized arguments|argument |the following arguments are required|ambiguous option)|Could not override .\S+.\.|Cannot find primary config|python[\d.]*(\.exe)?: can.t open file'
  advice: The program rejected its command line.
- name: zeroed-file
  library: torch
  class: checkpoint_corrupt
  match: 'filename .storages. not found|with files saved in the legacy \.tar format'
  advice: >-
    torch took the file for a tar archive, as it does one that begins with zeros: a node died before its data
    reached the disk. Use the checkpoint before it. A real tar file of very old torch needs weights_only=False.
- name: no-pickle
  library: torch
  class: checkpoint_corrupt
  match: 'Unsupported operand (0|60|80|118)\b|A load persistent id instruction was encountered'
  explains: [weights-only]
  advice: The file is no checkpoint. It was cut short, or is a web page or a Git LFS pointer saved in its place.
- name: weights-only
  library: torch
  class: user_error
  match: 'Weights only load failed'
  advice: >-
    Since torch 2.6, torch.load refuses pickled objects by default. The file is not damaged: if you trust it, pass
    weights_only=False or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.
- name: hub-refusal
  library: huggingface_hub, httpx
  class: user_error
  match: '40[134] Client Error|Client error .40[134] |HTTP Error 40[134]|is not a valid model identifier|gated repo|Incorrect path_or_model_id'
  advice: The server refused the name or the credentials. Check the model's name or path, and your token.
- name: download
  library: requests, httpx, urllib, huggingface_hub, boto
  class: io_error
  type: '.'
  match: 'HTTPS?ConnectionPool|(5\d\d Server|429 Client) Error|(Server error .5\d\d|Client error .429) |HTTP Error (5\d\d|429)|IncompleteRead|ChunkedEncodingError|urlopen error|Connection aborted|couldn.t connect to .https|Couldn.t reach |Could not connect to the endpoint|Read timeout on endpoint|(httpx|httpcore|aiohttp)\d?\.\S*(Timeout|Connect|Protocol|Payload|ReadError)|Consistency check failed|wandb.*CommError'
  advice: A download failed. Try again, or fetch the files beforehand and train from a local copy.
- name: remote-file
  library: datasets, fsspec
  class: io_error
  match: 'FileNotFoundError: \S*(hf|https?)://'
  advice: A streamed file could not be read; datasets reports a failed connection as a missing file. Try again.
- name: broken-archive
  library: torch, safetensors
  class: checkpoint_corrupt
  match: 'PytorchStreamReader failed (reading|locating)|Error while deserializing header|unexpected EOF, expected \d+ more bytes|storage has wrong (byte )?size|Invalid magic number; corrupt file'
- name: broken-pickle
  library: torch
  class: checkpoint_corrupt
  match: 'EOFError|invalid load key|pickle data was truncated|BadZipFile|\[Errno 22\] Invalid argument'
  raised_in: 'torch/serialization\.py in (_?(legacy_)?load|__init__)|torch/_weights_only_unpickler'
- name: worker-died
  library: torch
  class: data_error
  role: echo
  match: 'DataLoader worker \(pid.*\) exited unexpectedly|Pin memory thread exited unexpectedly|One of the subprocesses has abruptly died|BrokenProcessPool'
  advice: A loader process died without a traceback. Run with num_workers=0 to see why, and check host memory and /dev/shm.
- name: loader-timeout
  library: torch
  class: hang
  match: 'DataLoader timed out after'
  advice: A DataLoader worker stopped delivering batches. Check the storage that it reads.
- name: spawn-pipe
  library: Python
  class: unknown
  role: echo
  type: '(EOF|Unpickling)Error$'
  raised_in: 'multiprocessing/spawn\.py in _main'
  advice: A new process lost its parent while it started. Look for the parent's own error, or for a kill.
- name: bad-sample
  library: Pillow, OpenCV, NumPy, decord, soundfile, pyarrow, datasets
  class: data_error
  type: '.'
  match: 'cannot identify image file|image file is truncated|broken (data stream|PNG file)|Truncated File Read|DecompressionBomb|!_?(src|ssize)\.empty\(\)|DECORDError|/src/video/\w+\.cc|/modules/imgcodecs/|moov atom not found|Invalid data found when processing input|LibsndfileError|ArrowInvalid|DatasetGenerationError|Bad CRC-32|BadZipFile|tarfile\.ReadError|Compressed file ended before|Ran out of input|pickle data was truncated|invalid load key|Failed to interpret file|Unable to (synchronously )?open file \((truncated|file signature)'
- name: uneven-samples
  library: torch
  class: data_error
  match: 'stack expects each tensor to be equal size|Sizes of tensors must match|should be of equal size|resize storage that is not resizable|found <class .NoneType'
  within: '_utils/collate\.py'
  advice: The samples of one batch differ in size or kind. Resize or pad them, or pass a collate_fn.
