# Hardware, memory and storage. These come early because they surface inside any library's frames.
- name: gpu-fault
  library: CUDA, ROCm, Linux
  class: gpu_hardware
  match: 'uncorrectable (ECC|NVLink) error|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|fallen off the bus|GPU is lost|Unable to determine the device handle for GPU|NVRM: Xid \S+ (48|6[1-4]|7[49]|9[245]|119|120|140),|Invalid access of peer GPU memory over nvlink or a hardware error|HW Exception by GPU.*ECC|GPU requires reset|nvmlDeviceGetHandleByIndex\S* failed'
  explains: [cuda_error, hang, network, native_crash, driver]
- name: shm-full
  library: torch, NCCL
  class: shared_memory
  match: 'insufficient shared memory|out of shared memory|unable to (write to file|resize file|open shared memory object|allocate shared memory|mmap \d+ bytes from file </torch_)(.*torch_|\(shm\)|\d)|(creating|attaching to) shared memory segment|failed to create shared memory file|failed to extend /dev/shm|No space left on device.*/dev/shm|worker \(pid \d+\) is killed by signal: Bus error'
  explains: [native_crash, network, disk_full]
  advice: /dev/shm is too small. Start the container with --shm-size or --ipc=host, or use fewer DataLoader workers.
- name: semaphore-space
  library: Python
  class: shared_memory
  match: 'No space left on device'
  raised_in: 'multiprocessing/(synchronize|heap|shared_memory)\.py'
- name: descriptors
  library: torch, Linux
  class: shared_memory
  match: 'received 0 items of ancdata|Too many open files'
  advice: >-
    The process ran out of file descriptors. Raise ulimit -n, use fewer DataLoader workers, or copy the
    tensors that you keep from batches.
- name: locked-memory
  library: NCCL, UCX
  class: environment
  match: 'ibv_(reg_\w*mr|create_[cq][qp])\w*.* failed.*Cannot allocate memory'
  explains: [network, host_oom]
  facts: [no_device]
  advice: >-
    The network card could not pin memory, which is usually the limit on locked memory. Set ulimit -l unlimited
    in the job (docker: --ulimit memlock=-1; SLURM: --propagate=NONE).
- name: garbled-object
  library: torch.distributed
  class: hang
  match: 'more than 1EB|UnpicklingError|EOFError|size calculation overflowed|negative dimension'
  within: 'distributed_c10d\.py in \w*_object'
  facts: [mismatch]
  advice: >-
    A rank read another collective's data as a Python object, so the ranks called different collectives. Look for
    a branch that only some ranks take.
- name: nccl-host-allocation
  library: NCCL
  class: host_oom
  match: 'Failed to (CUDA host alloc|malloc) \d+ bytes'
  explains: [fabric, backend, nccl-cuda]
- name: host-allocator
  library: torch, NumPy, C++, Linux, Windows
  class: host_oom
  match: 'DefaultCPUAllocator: (can.t allocate|not enough) memory|std::bad_alloc|Cannot allocate memory|Unable to allocate [\d.]+ \wiB for an array|paging file is too small|Couldn.t open shared file mapping.*1455|Insufficient memory\) Failed to allocate|ArrowMemoryError'
- name: memory-error
  library: Python
  class: host_oom
  type: '(^|\.|Array)MemoryError$'
- name: worker-killed
  library: torch
  class: host_oom
  match: 'DataLoader worker \(pid \d+\) is killed by signal: Killed'
  advice: >-
    A DataLoader worker got SIGKILL, which nearly always comes from the kernel's out-of-memory killer. Use
    fewer workers or a smaller prefetch_factor, or ask for more memory.
- name: nccl-allocation
  library: NCCL
  class: cuda_oom
  match: 'Cuda failure (\d+ )?.out of memory|Failed to CUDA [cm]alloc'
  explains: [cuda_error, fabric, backend]
- name: cuda-oom
  library: torch, CUDA, ROCm, NCCL
  class: cuda_oom
  match: '(CUDA|HIP|XPU|NPU|MPS backend) out of memory|(?i:(cuda|hip)( runtime)? (error|failure)[^a-z]*(\[CUDA\]: )?out of memory)|\[(CUDA|HIP)\]: out of memory|CU(BLAS|DNN|SPARSE)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|NVML_SUCCESS == .*INTERNAL ASSERT FAILED.*CUDACachingAllocator|torch\.(cuda\.)?OutOfMemoryError: '
  explains: [cuda_error]
- name: no-space
  library: Linux, Windows, datasets
  class: disk_full
  match: 'No space left on device|Disk quota exceeded|Not enough (free )?disk space|not enough space on the disk|database or disk is full'
  explains: [io_error]
- name: short-write
  library: torch
  class: disk_full
  match: 'PytorchStreamWriter failed writing file|inline_container.cc:\d+\] \. unexpected pos'
  advice: torch.save could not write the whole file, which nearly always means a full disk or quota. Check df and quota.
- name: transport-errno
  library: UCX, NCCL, Open MPI
  class: network
  match: '(\bUCX +ERROR|pml_ucx\.c|\bibv_\w+|NET/(IB|OFI)).*(Input/output error|Remote I/O error)'
  advice: This rank's network card or its driver failed. Restart; if it is the same node again, exclude it.
- name: socket-errno
  library: gloo, torch.distributed
  class: network
  role: echo
  type: '.'
  match: '(gloo/transport/|Dist(Network|Backend)Error).*Transport endpoint is not connected'
- name: storage
  library: Linux
  class: io_error
  match: 'Input/output error|Stale file handle|Transport endpoint is not connected|Remote I/O error|Cannot send after transport endpoint shutdown|Host is down: |\[Errno (16|37|67|70|107|112|116|121|127|512|52\d)\]|\[Errno (11|6[24]|10[0-4]|11[013])\] [\w ]+: b?[''"]'
  advice: The file system failed a read or a write. It is usually brief; if it repeats, tell the storage's administrators.
