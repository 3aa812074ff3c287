# What schedulers, container runtimes and people do to a job from outside.
- name: slurm-time-limit
  library: SLURM
  class: time_limit
  role: verdict
  match: 'CANCELLED AT \S+ DUE TO TIME LIMIT|State: TIMEOUT'
  explains: [cancelled, killed, preempted]
  advice: SLURM ended the job at its time limit. Resume from the last checkpoint, or ask for more time.
- name: other-time-limit
  library: submitit, PBS, LSF
  class: time_limit
  role: verdict
  match: 'this job is timed-out|Job not requeued because: timed-out|PBS: job killed: walltime|TERM_RUNLIMIT'
  explains: [cancelled, killed]
- name: slurm-node-failure
  library: SLURM
  class: node_failure
  role: verdict
  match: 'CANCELLED AT \S+ DUE TO NODE FAILURE|srun: error: Node failure on|State: NODE_FAIL'
  explains: [cancelled, killed, hang, network, rendezvous]
- name: slurm-preemption
  library: SLURM
  class: preempted
  role: verdict
  match: 'CANCELLED AT \S+ DUE TO (PREEMPTION|JOB REQUEUE)|State: PREEMPTED|srun: .*\bPREEMPTED'
  explains: [cancelled, killed]
- name: other-preemption
  library: submitit, LSF
  class: preempted
  role: verdict
  match: 'this job is preempted|TERM_PREEMPT'
  explains: [cancelled, killed]
- name: slurm-oom
  library: SLURM
  class: host_oom
  role: verdict
  match: 'Detected \d+ oom[-_]kill event|task \d+: Out Of Memory|[Ee]xceeded (job |step |virtual )?memory limit|State: OUT_OF_MEMORY'
  explains: [killed, cancelled, hang, network]
  advice: The job went over its memory allocation. Ask for more (--mem), or use fewer DataLoader workers.
- name: kernel-oom
  library: Linux, Kubernetes, PBS, LSF, Ray
  class: host_oom
  role: verdict
  match: '[Oo]ut of memory: Kill(ed)? process|(Reason|reason|STATUS)\W+OOMKilled|job killed: v?mem |TERM_MEMLIMIT|killed due to (the node running low on memory|memory pressure)'
  explains: [killed, cancelled, hang, network]
- name: slurm-cancel
  library: SLURM, LSF
  class: cancelled
  role: verdict
  match: '(JOB|STEP) \S+ (ON \S+ )?CANCELLED AT [\dT:-]+ ?(DUE [tT][oO] SIGNAL (Terminated|Interrupt) ?)?\*\*\*|State: CANCELLED|TERM_OWNER'
  explains: [worker-signalled, shell-terminated]
  advice: The job was cancelled with scancel, or by srun after one of its tasks ended.
- name: ctrl-c
  library: Python
  class: cancelled
  role: verdict
  type: 'KeyboardInterrupt$'
  advice: The run was interrupted with Ctrl-C (SIGINT).
- name: lightning-ctrl-c
  library: Lightning
  class: cancelled
  role: verdict
  match: 'Detected KeyboardInterrupt, attempting graceful shutdown'
- name: handled-ctrl-c
  library: any trainer
  class: cancelled
  role: symptom
  match: '(?i)keyboard ?interrupt(ion|ed)?[.,!]? +(exit|stop|sav|received|detected|caught)|(caught|received|detected|got) (a )?keyboard ?interrupt|training (was )?interrupted by (the )?user'
  advice: The run was interrupted with Ctrl-C (SIGINT).
- name: hang-up
  library: torchrun
  class: cancelled
  role: verdict
  match: 'Process \d+ got signal: 1\b|Received (1|Signals.SIGHUP) death signal'
  advice: The terminal closed (SIGHUP). torchrun handles that signal even under nohup, so use tmux, screen or setsid.
- name: interrupted
  library: torchrun
  class: cancelled
  role: verdict
  match: 'Process \d+ got signal: [23]\b|Received (2|Signals.SIGINT) death signal'
  advice: The run was interrupted with Ctrl-C (SIGINT).
- name: terminated
  library: torchrun
  class: cancelled
  role: symptom
  match: 'Process \d+ got signal: \d+|Received \S+ death signal'
  explains: [worker-signalled, shell-terminated]
  advice: Something outside the run sent it a signal. If it ran on several nodes, read the other nodes' logs too.
