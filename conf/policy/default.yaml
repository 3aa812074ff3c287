# Each class of failure has a ladder: a list of responses, called rungs. A failure takes the first rung whose
# conditions hold and that has not been used up. If none is left, the run stops. Once the run gets past the
# step that failed, all rungs are available again. docs/reference/remedies.md explains the keys.
ladders:
  nan_loss:
    # An outlier that only overflows is best dropped: with more range it would spoil the running statistics.
    - {action: rollback, remedies: [drop_bad_updates], when: [bad_batch, loss_recovered]}
    - {action: rollback, remedies: [bf16], when: [bf16_possible, sudden]}
    - {action: rollback, remedies: [drop_bad_updates], when: [bad_batch]}
    - {action: rollback, remedies: [fp32], when: [half_precision, sudden]}
    # If the NaN returns later, a lower learning rate only delayed the overflow: try more range before another cut.
    - {action: rollback, remedies: [bf16], when: [bf16_possible, recurring]}
    - {action: rollback, remedies: [fp32], when: [half_precision, recurring]}
    - {action: rollback, remedies: ["skip_batches:{spike}"]}
    - {action: rollback, remedies: ["lr_scale:0.5"]}
    - {action: rollback, remedies: [bf16], when: [bf16_possible]}
    - {action: rollback, remedies: [fp32], when: [half_precision]}
    - {action: rollback, remedies: ["lr_scale:0.5", fp32], when: [half_precision]}
    - {action: rollback, remedies: ["lr_scale:0.2", fp32], when: [half_precision], depth: 2}
    - {action: rollback, remedies: ["lr_scale:0.2"], depth: 2}
  ddp_unused_parameters:
    - {remedies: [find_unused_parameters], unless: [static_graph]}
    - {remedies: [find_unused_parameters, "static_graph:false"], when: [static_graph]}
  ddp_marked_twice:
    - {remedies: [non_reentrant], when: [checkpointing]}
    - {remedies: [static_graph], unless: [accumulates, static_graph]}
    - {remedies: ["find_unused_parameters:false"], when: [find_unused_parameters]}
  ddp_graph_changed:
    - {remedies: ["static_graph:false", find_unused_parameters]}
  data_parallel:
    - {remedies: [ddp]}
    - {remedies: [one_device]}
  cuda_oom:
    - {adds: true, when: [memory_taken], times: 2}
    - {remedies: [expandable_segments], adds: true, unless: [old_allocator, unfragmented]}
    - {remedies: [recompute], adds: true, unless: [in_evaluation]}
    - {remedies: ["micro_batch:0.5"], adds: true, unless: [in_evaluation], times: 2}
  host_oom:
    - {remedies: ["loader_workers:0.5"], when: [loader_workers]}
    - {action: requeue, remedies: ["more_memory:2"]}
    - {action: requeue, remedies: ["more_memory:4"]}
  shared_memory:
    - {remedies: ["loader_workers:0.5"]}
    - {remedies: ["loader_workers:0"]}
  attention_kernel:
    - {remedies: [fp32], when: [under_bf16]}
    - {remedies: [plain_attention]}
  device_assert:
    - {remedies: [launch_blocking]}
  cuda_error:
    - {remedies: [fp32], when: [under_bf16]}
    - {action: exclude_node, when: [only_this_host]}
    - {}
    - {remedies: [cudnn_off], when: [cudnn]}
    - {remedies: [launch_blocking]}
  gpu_hardware:
    - {action: exclude_node, times: 3}
    - {}
  node_failure:
    - {action: exclude_node, times: 3}
    - {action: requeue, times: 3, when: [scheduler]}
    - {unless: [scheduler]}
  hang:
    - {remedies: ["loader_workers:0"], adds: true, when: [worker_stuck]}
    - {remedies: ["timeout_scale:3"], adds: true, when: [timed_out, late_rank_works], times: 2}
    - {adds: true}
    # One long call into native code looks like a rank that spins, so a restart comes first.
    - {remedies: ["timeout_scale:3"], adds: true, when: [timed_out, late_rank_busy], unless: [late_rank_works]}
    - {remedies: [nccl_p2p_off], when: [nccl, before_first_step], unless: [culprit]}
    - {action: exclude_node, adds: true}
    - {adds: true, times: 2}
  desync:
    - {remedies: [even_loaders], when: [uneven_loaders]}
    - {remedies: [find_unused_parameters], when: [skipped_reduction], unless: [find_unused_parameters]}
    - {adds: true, unless: [skipped_reduction]}
  network:
    - {action: exclude_node, when: [same_host]}
    - {times: 5}
  rendezvous:
    - {remedies: ["timeout_scale:3"], adds: true, when: [timed_out, late_rank_works], times: 2}
    - {remedies: ["timeout_scale:3"], adds: true, when: [timed_out, late_rank_busy, same_host], times: 2}
    - {action: exclude_node, adds: true, when: [same_host]}
    - {adds: true, times: 5}
  io_error:
    - {action: exclude_node, when: [same_host]}
    - {times: 5}
  native_crash:
    - {action: exclude_node, when: [same_host]}
    - {times: 3}
  killed:
    - {action: exclude_node, when: [same_host]}
    - {times: 5}
  preempted:
    - {action: requeue, times: 8}
  time_limit:
    - {action: requeue, times: 2}
  disk_full:
    - {action: wait_for_space, times: 3}
  checkpoint_corrupt:
    - {action: previous_checkpoint, times: 4}
    - {}
  data_error:
    - {remedies: [skip_bad_samples], when: [bad_sample]}
    - {adds: true}
  unknown:
    - {remedies: [fp32], when: [under_bf16]}
    - {}
  index_out_of_range: []
  user_error:
    - {remedies: [fp32], when: [under_bf16]}
    - {remedies: [trust_own_checkpoints], when: [own_checkpoint]}
    - {adds: true, when: [race]}
  environment:
    - {remedies: [fp32], when: [under_bf16]}
  cancelled: []
