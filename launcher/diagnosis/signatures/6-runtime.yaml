# CUDA, collectives, and how processes end. Most of this follows from something else, so it comes last.
- name: kernel-assert
  library: CUDA, ROCm
  class: device_assert
  match: 'device-side assert triggered|thread: \[[\d,]+\] Assertion .* failed|Device-side assertion .* failed'
  explains: [cuda_error]
- name: cudnn
  library: cuDNN, MIOpen
  class: cuda_error
  match: 'CUDNN_STATUS_[A-Z_]+|cuDNN (Frontend )?[Ee]rror|Unable to find a valid cuDNN algorithm|unable to find an engine to execute|miopenStatus\w+'
  facts: [cudnn]
  advice: cuDNN failed. It does so when GPU memory is nearly full; otherwise try torch.backends.cudnn.enabled = False.
- name: launch-failure
  library: CUDA
  class: cuda_error
  match: 'unspecified launch failure'
  advice: A kernel died, as it does when a GPU fails. If it repeats on this node, look for an Xid in dmesg.
- name: expandable-segments
  library: torch
  class: cuda_error
  match: '!handles_\.at\(i\)'
  advice: >-
    The allocator failed in its expandable segments, often with the GPU nearly full. Take expandable_segments
    out of PYTORCH_CUDA_ALLOC_CONF, or forbid that remedy.
- name: cuda
  library: CUDA, ROCm, cuBLAS, Triton
  class: cuda_error
  match: '(CUDA|HIP|CUDA driver|cuFFT|cusolver) error: |(CU|HIP)(BLAS|SPARSE|SOLVER)_STATUS_[A-Z_]+|(cuda|cublas) runtime error|Triton Error \[(CUDA|HIP)\]|illegal memory access was encountered|Cuda failure|(Memory access fault|HW Exception) by GPU|HSA_STATUS_ERROR'
- name: kernel-source
  library: bitsandbytes, apex, other CUDA extensions
  class: cuda_error
  match: 'Error .* at line \d+ in file \S+\.cu\b|(?i:cuda) (kernel )?(error|failed).*\.cuh?\b|INTERNAL ASSERT FAILED at \S*c10/cuda/'
- name: nccl-cuda
  library: NCCL
  class: cuda_error
  role: symptom
  match: 'unhandled cuda error|ncclUnhandledCudaError'
  advice: A CUDA call inside NCCL failed, often for lack of GPU memory. NCCL_DEBUG=WARN prints which.
- name: port-taken
  library: torch.distributed
  class: rendezvous
  match: 'server socket has failed to listen|(Error|what\(\)): .*([Aa]ddress already in use|EADDRINUSE)'
  advice: Another process holds the port. Choose another --master-port, or end what is left of an earlier run.
- name: store-timeout
  library: torch.distributed
  class: rendezvous
  role: symptom
  match: 'client socket has timed out|Timed out initializing process group|waiting for clients\. \d+/\d+ clients joined|RendezvousTimeoutError|connect\(\) timed out|gloo/transport/.*Connect timeout|retrieving ncclUniqueId from.*(?i:timeout)'
  facts: [timed_out]
  advice: &unreached Not every rank reached the store. Check the master address and port, the world size, and that all nodes started.
- name: start-timeout
  library: torch.distributed
  class: rendezvous
  role: symptom
  match: '(?i)timeout|timed out'
  within: &starting 'in (init_process_group|next_rendezvous|_create_c10d_store|_create_tcp_store|_assign_worker_ranks)\b'
  facts: [timed_out]
- name: store-unreachable
  library: torch.distributed
  class: rendezvous
  role: symptom
  match: 'client socket has failed to connect to any|Rendezvous(Closed|State)Error|connectFullMesh failed|retrieving ncclUniqueId from'
  advice: *unreached
- name: store-start
  library: torch.distributed
  class: rendezvous
  role: symptom
  match: '(?i)connection|broken pipe|DistNetworkError|DistStoreError'
  within: *starting
- name: store-creation
  library: torch.distributed
  class: rendezvous
  role: symptom
  type: '(Runtime|OS|Dist\w*)Error$'
  raised_in: 'in (_create_c10d_store|_create_tcp_store|next_rendezvous)\b'
- name: collective-timeout
  library: NCCL, gloo, torch.distributed
  class: hang
  role: symptom
  match: 'Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send) operation|timed out in blocking wait|watchdog detected operation timeout|collective operation timed out|NCCL (operation timed out|timeout in: )|Error: Operation timed out(!| after \d+ ?ms)|(failed to pass|timed out in) monitoredBarrier|Socket Timeout|(wait|barrier) timeout after \d+ms|Application timeout caused pair closure'
  facts: [timed_out]
# Any rank may print these, the one at fault too.
- name: timeout-notice
  library: torch.distributed
  class: hang
  role: symptom
  match: 'dump signal due to a collective timeout|watchdog got stuck for|Heartbeat monitor timed out'
  facts: [timed_out]
- name: collective-mismatch
  library: gloo, torch.distributed
  class: hang
  role: symptom
  match: 'op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives on ranks|Received data size doesn.t match expected size'
  facts: [mismatch]
  advice: >-
    The ranks called different collectives. Look for a branch that only some ranks take, or for parameters that
    only some ranks use (find_unused_parameters=True).
- name: nccl-mismatch
  library: NCCL
  class: hang
  match: 'NET/(IB|Socket) : .*(collective mismatch error|message truncated : receiving)'
  explains: [nccl-misuse]
  facts: [mismatch]
  advice: >-
    The ranks gave a collective tensors of different sizes. Look for a branch that only some ranks take, or for
    NCCL_PROTO or NCCL_ALGO set on only some of them.
- name: fabric
  library: NCCL
  class: network
  role: symptom
  match: 'NET/(IB|OFI)(/GIN)? ?: .*(Got completion|Got CQE with error|async fatal event|completed with error)|nccl(System|Internal)Error|NCCL error.*internal error|unhandled system error|internal error - please report this issue to the NCCL|Call to ibv_\w+ failed|An error occurred in MPI_(All|Bcast|Barrier|Reduce|I?[Ss]end|I?[Rr]ecv|Wait)'
  advice: NCCL's transport failed. NCCL_DEBUG=WARN names the call; check the fabric and NCCL_SOCKET_IFNAME.
- name: peer-gone
  library: gloo, NCCL, torch.distributed
  class: network
  role: echo
  match: 'Connection (closed|reset) by (remote )?peer|ncclRemoteError|remote process exited or there was a network error|[Ff]ailed to recv, got 0 bytes|RendezvousConnectionError|DistNetworkError|gloo/transport/.*(Read error|writev|Socket (unexpectedly )?closed)|NCCL communicator was aborted'
  advice: A peer went away. If it ran on another node, the cause is in that node's log.
- name: nccl-misuse
  library: NCCL
  class: user_error
  role: symptom
  type: '.'
  match: 'NCCL [Ee]rror.*invalid (usage|argument)|invalid (usage|argument) \(run with NCCL_DEBUG'
  advice: NCCL rejected a call, most often since ranks share a GPU or disagree on the world size. NCCL_DEBUG=WARN says which.
- name: backend
  library: torch.distributed
  class: network
  role: symptom
  type: 'Dist(Backend|Store)?Error$'
- name: transport-source
  library: gloo, torch.distributed
  class: network
  role: echo
  type: '.'
  match: 'gloo/transport/|NCCL error in: |c10d/(TCPStore\w*|socket)\.cpp'
- name: pipe-closed
  library: Python
  class: network
  role: echo
  type: '^(BrokenPipe|Connection(Reset|Refused|Aborted))Error$'
- name: worker-pipe
  library: Python
  class: data_error
  role: echo
  type: '(EOF|FileNotFound)Error$'
  raised_in: 'multiprocessing/(connection|reduction)\.py'
  within: 'torch/(utils/data|multiprocessing/reductions)'
- name: process-pipe
  library: Python
  class: unknown
  role: echo
  type: '(EOF|FileNotFound)Error$'
  raised_in: 'multiprocessing/(connection|reduction)\.py'
  advice: A helper process went away, and this text does not say why. Look for its own error, and check host memory.
- name: crash
  library: Python, torch, the shell
  class: native_crash
  role: symptom
  match: 'Fatal Python error: (Segmentation|Bus|Illegal|Floating)|Segmentation fault|segmentation fault encountered in worker|Caught signal (4|7|8|11) \(|(Bus error|Illegal instruction|Floating point exception) +\(core dumped\)|double free or corruption|(free|munmap_chunk|malloc)\(\): (invalid|corrupted|unaligned)|corrupted (size vs|double-linked)|Windows fatal exception: access|is killed by signal: (Aborted|Illegal|Floating)'
- name: worker-interrupted
  library: torch
  class: cancelled
  role: echo
  match: 'is killed by signal: (Interrupt|Hangup)'
  advice: Ctrl-C or a closed terminal ended a DataLoader worker.
- name: worker-signalled
  library: torch
  class: killed
  role: echo
  match: 'DataLoader worker \(pid \d+\) is killed by signal: (Term|Quit|User|Alarm|CPU|File|Trace|Broken|Bad|Real|Unknown)'
  advice: Something sent a DataLoader worker a signal, which was not the out-of-memory killer's. Restart the run.
- name: crash-status
  library: torchrun, mp.spawn, DeepSpeed, accelerate, Lightning
  class: native_crash
  role: symptom
  match: '(exitcode *:|return code =|exit code|terminated with code|exit status) (-(4|7|8|11)|139|3221225477)\b|(with signal |with <Signals\.)SIG(SEGV|BUS|ILL|FPE)'
- name: kill-status
  library: torchrun, mp.spawn, DeepSpeed, accelerate, Lightning, SLURM, the shell
  class: killed
  role: symptom
  match: '(exitcode *:|return code =|exit code|terminated with code|exit status) (-9|137)\b|(with signal |with <Signals\.)SIGKILL|(?m:^Killed\s*$|[\]:] ?Killed\s*$)|: +\d+ Killed  |KILLED AT \S+ WITH SIGNAL 9'
- name: shell-terminated
  library: the shell
  class: killed
  role: echo
  match: '(?m:^Terminated\s*$)|: +\d+ Terminated  +.*(python|torchrun|deepspeed|accelerate)'
  advice: Something outside the run sent it SIGTERM, such as kill or a scheduler. Resume it if that was not meant.
- name: abort-status
  library: torchrun, mp.spawn, DeepSpeed, C++
  class: native_crash
  role: exit
  match: '(exitcode *:|return code =|exit code|terminated with code) (-6|134)\b|(with signal |with <Signals\.)SIGABRT|Aborted +\(core dumped\)|task \d+: Aborted|Fatal Python error: Aborted|terminate called (after throwing|without an active)'
- name: terminate-status
  library: torchrun, mp.spawn, DeepSpeed
  class: cancelled
  role: exit
  match: '(\(exitcode:|return code =|exit code) -(1|2|15)\b|(with signal |with <Signals\.)SIG(TERM|INT|HUP)'
  advice: Something outside the run sent a rank a signal to stop.
- name: launcher-exception
  library: torchrun, mp.spawn, Ray, submitit
  class: unknown
  role: exit
  type: '(ChildFailed|ActorDied|RayActor|FailedJob|UncompletedJob)Error$|RayTaskError|Process(Raised|Exited)Exception$|^SystemExit$'
- name: launcher-subprocess
  library: torch.distributed.launch, accelerate, mp.spawn
  class: unknown
  role: exit
  type: 'CalledProcessError$|^Exception$'
  raised_in: 'distributed/launch\.py|accelerate/commands/launch\.py|multiprocessing/spawn\.py in join'
- name: launcher-command
  library: torch.distributed.launch, accelerate
  class: unknown
  role: exit
  type: 'CalledProcessError$'
  match: 'Command .\[.\S*(python[\d.]*(\.exe)?|torchrun|deepspeed|accelerate).,'
- name: failure-status
  library: torchrun, DeepSpeed, Lightning, SLURM, Open MPI
  class: unknown
  role: exit
  match: 'failed \(exitcode: \d|exits with return code = [1-9]|Exited with exit code [1-9]|terminated with (exit )?code [1-9]|State: FAILED|CANCELLED AT \S+ DUE (TO TASK FAILURE|[tT][oO] SIGNAL Killed)|FAILED \(non-zero exit code or other|exited with non-zero status|MPI_ABORT was invoked|MPI_ERRORS_ARE_FATAL|Root Cause \(first observed failure\)'
