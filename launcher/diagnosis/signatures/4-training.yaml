# Faults of the model and its training: indices, non-finite numbers, DDP, DataParallel, attention kernels.
- name: label-out-of-range
  library: torch, VISSL
  class: index_out_of_range
  match: 'pred\.shape\[1\]=\d+ and target\.max\(\)|Target -?\d+ is out of bounds|Assertion .?(t|cur_target) >= 0 && (t|cur_target) < n_classes|Class values must be (smaller than num_classes|non-negative)'
  explains: [device_assert, cuda_error, native_crash, hang, network]
  advice: >-
    A label is negative or not below the number of outputs. Compare the labels' minimum and maximum with the
    last layer's size, and check that this config trains a classifier on real labels, not on sample indices.
- name: token-out-of-range
  library: torch
  class: index_out_of_range
  match: 'index out of range in self|index out of range: Tried to access index \d+ out of table|srcIndex < srcSelectDimSize|Index \d+ of input takes value -?\d+ which is not in the valid range|Expected idx >= 0 && idx < num_embeddings'
  explains: [device_assert, cuda_error, native_crash, hang, network]
  advice: >-
    An id is outside an embedding table. Compare the largest token id with the vocabulary (resize the
    embeddings after adding tokens), and the sequence length with the number of positions.
- name: kernel-index
  library: torch
  class: index_out_of_range
  match: 'Assertion .?.*(index out of bounds|indexValue >= 0|idx_dim >= 0|input_index < |dstIndex < )'
  explains: [device_assert, cuda_error, native_crash, hang, network]
- name: gather-index
  library: torch
  class: index_out_of_range
  match: 'RuntimeError: index -?\d+ is out of bounds for dimension|Error: out of range: tried to access index'
- name: loss-scale-floor
  library: DeepSpeed, fairseq
  class: nan_loss
  match: 'loss scale already at minimum|Minimum loss scale reached'
  advice: >-
    Gradients overflow in fp16 at every loss scale. Go back to an earlier checkpoint and train in bf16 or fp32,
    or with a lower learning rate.
- name: probe-stop
  library: launcher
  class: nan_loss
  match: '\[launch\] rank \d+ stops at step \d+: '
- name: collective-nan-check
  library: torch
  class: nan_loss
  match: '(NanCheck\.cu|c10d/Utils\.cu).*Assertion'
  explains: [device_assert, cuda_error, native_crash, hang, network]
- name: loss-scale-zero
  library: apex
  class: nan_loss
  type: 'ZeroDivisionError'
  raised_in: 'apex/amp/'
- name: non-finite-check
  library: torch, Megatron, detectron2, NumPy, SciPy, scikit-learn
  class: nan_loss
  match: 'returned nan values in its|is non-finite, so it cannot be clipped|found (NaN|Inf) in local|Loss became infinite or NaN|contain Inf/NaN|probability tensor contains either|cannot convert float (NaN|infinity) to integer|range of \[.*(nan|inf).*\] is not finite|Input( \w+)? contains (NaN|infinity)|matrix contains invalid numeric entries|cost matrix is infeasible|must not contain infs or NaNs|The histogram is empty|input (matrix )?contained non-finite'
  explains: [device_assert]
- name: non-finite-distribution
  library: torch
  class: nan_loss
  match: 'Expected parameter \w+ .*to satisfy the constraint Real|(?i:found invalid values:?\s*tensor\(\[*\s*nan)|The parameter (loc|logits|probs) has invalid values'
- name: floating-point-error
  library: Python
  class: nan_loss
  type: 'FloatingPointError$'
- name: non-finite-raised
  library: any trainer
  class: nan_loss
  type: '(^|\.)(Assertion|Runtime|Value|Arithmetic|Overflow)Error$|^Exception$|(?i:nan|diverge)[A-Z]'
  match: '(?i)(loss|grad|weight|param|output|logit|activation|norm|tensor|pred).*(\bnans?\b|non-?finite|not finite|(is|was|became|contains?|has|:|=) (an? )?-?inf\b|infinite\b|diverged)|(\bnans?\b|non-?finite).*(loss|grad|weight|param|output|logit|activation|detected|encountered|found)|(found|detected|encountered|got) (an? )?nans?\b|\bdiverged\b'
- name: non-finite-assert
  library: any trainer
  class: nan_loss
  type: 'AssertionError$'
  raised_in: 'assert.*(isnan|isfinite|isinf|boxes\d?\[:, 2:\] >= boxes)'
- name: non-finite-notice
  library: DINO, DINOv2, MAE, DETR, torchvision references
  class: nan_loss
  role: symptom
  match: '(?i)\bnans? (detected|encountered|found)|loss (is|became|become) (-?inf|nan|non-finite|not finite)|(nan|non-finite) loss (detected|encountered|at)|= (nan|inf) is not finite'
  explains: [bare-assertion, library-assertion]
  advice: >-
    The trainer stopped itself on a non-finite loss. Resume from well before it, or from step 0 if no checkpoint
    is that old, with a lower learning rate or longer warm-up; if it trains in fp16, try bf16 or fp32. An (inf)
    in a running mean beforehand is not the cause.
- name: ddp-graph-changed
  library: torch
  class: ddp_graph_changed
  match: 'training graph has changed in this iteration'
  explains: [ddp_unused_parameters]
- name: static-graph-accumulation
  library: torch
  class: user_error
  match: 'expect_autograd_hooks_.{0,3}INTERNAL ASSERT FAILED'
  advice: DDP's static_graph=True cannot be combined with no_sync() (gradient accumulation) here. Turn one of them off.
- name: ddp-marked-twice
  library: torch
  class: ddp_marked_twice
  match: 'Expected to mark a variable ready only once|has been marked as ready twice'
- name: ddp-unused
  library: torch, Lightning
  class: ddp_unused_parameters
  match: 'Expected to have finished reduction in the prior|has parameters that were not used in producing (the )?loss|indices which did not receive grad for rank'
- name: loss-keys-differ
  library: mmdetection
  class: user_error
  role: echo
  match: 'loss log variables are different across GPUs'
  advice: Some rank skipped a loss term, usually after NaN or on a batch without targets.
- name: data-parallel-placement
  library: torch
  class: data_parallel
  match: 'module must have its parameters and buffers on device'
  advice: The model is not on the first of DataParallel's device_ids. Move it there, or switch to DistributedDataParallel.
- name: data-parallel-stand-in
  library: launcher
  class: data_parallel
  match: 'DDP cannot stand in for DataParallel: '
  advice: DDP would not give DataParallel's result for this script. Use one device, or port the script to DDP.
- name: data-parallel-gather
  library: torch
  class: data_parallel
  type: '(Type|Value|Assertion|Runtime|Attribute)Error$'
  within: 'nn/parallel/data_parallel\.py in gather'
  advice: >-
    DataParallel cannot gather what the model returns: every leaf must be a tensor, of one shape on all
    devices, and a plain int or str is not. Switch to DistributedDataParallel, which gathers nothing.
- name: data-parallel-scatter
  library: torch
  class: data_parallel
  type: '(Type|Value|Runtime)Error$'
  within: 'nn/parallel/data_parallel\.py in (scatter|replicate)'
  advice: DataParallel cannot split this input or copy this model. Switch to DistributedDataParallel, which does neither.
- name: replica-device
  library: torch
  class: data_parallel
  match: 'same device.*cuda:\d+.*cuda:\d+|device \d+ does not equal \d+|on different GPUs|is on cuda:\d+, different from other tensors on cuda'
  within: 'parallel_apply\.py|in replica \d+ on device'
  advice: A replica uses a tensor that DataParallel did not copy to its device. Switch to DistributedDataParallel.
- name: replica-parameters
  library: torch
  class: data_parallel
  type: 'StopIteration$'
  within: 'parallel_apply\.py|in replica \d+ on device'
  advice: DataParallel's replicas have no parameters(), so next(self.parameters()) fails. Switch to DistributedDataParallel.
- name: replica-without-input
  library: torch
  class: data_parallel
  match: 'forward\(\) missing \d+ required positional argument'
  within: 'in replica [1-9]\d* on device'
  advice: The batch was smaller than the number of devices, so a replica got no input. Use drop_last=True, or DDP.
- name: attention-unsupported
  library: xformers, flash-attn, torch
  class: attention_kernel
  match: 'No operator found for .memory_efficient_attention|No such operator xformers::|FlashAttention (only support|(for|back)ward .*(only support|requires)|does not support)|No available kernel\. +Aborting|No viable backend for scaled_dot_product|cutlass[FB]: no kernel found|Expected is_sm\d+.* to be true|CUDA error \(.*flash.*\): |No dot product attention (backend|support)'
- name: xformers-kernel
  library: xformers
  class: attention_kernel
  match: 'CUDA error: (invalid (configuration )?argument|no kernel image|an illegal|misaligned|operation not supported)|Expected .* to be true, but got false|Triton Error'
  within: 'xformers/ops/'
  advice: >-
    An xformers kernel does not support this GPU or shape; before 0.0.17 its backward pass fails on RTX 30-series
    cards for heads wider than 64. Upgrade xformers, or uninstall it so that the model falls back to plain
    attention, which needs more memory.
- name: fused-attention-kernel
  library: flash-attn, torch
  class: attention_kernel
  match: 'CUDA error: (invalid (configuration )?argument|no kernel image|an illegal|misaligned)|Expected .* to be true, but got false|cuDNN Frontend error'
  raised_in: 'flash_attn/flash_attn_interface|scaled_dot_product_attention\('
- name: attention-source
  library: flash-attn, xformers, Transformer Engine, torch
  class: attention_kernel
  match: '(?i:(cuda|cudnn) error|assert).*(flash[-_]att\w+|xformers/csrc|fused_attn|transformers/cuda)/\S*\.(cu|h|cpp)|(flash[-_]att\w+|xformers/csrc|fused_attn)/\S*\.(cu|h|cpp)\b.*(?i:(cuda|cudnn) error)'
