# All other Python exceptions. `user_error` stops a run, so it takes evidence of a bug; the rest is `unknown`.
- name: missing-package
  library: any
  class: environment
  type: '.'
  match: '(?i)No module named|\b(is|are|was|be) not (properly |correctly )?installed|(must|needs? to|has to|to) be installed|\b(please|need to|must|you should) (re)?install\b|\b(pip3?|conda) install\b|not found in your environment|(package|library|module) (is )?(required|missing)\b'
  advice: A package is missing, or is of another version than the code needs. Install what the error names.
- name: loader-exception
  library: torch
  class: data_error
  type: '(OS|IO|FileNotFound|IsADirectory|EOF|Value|Assertion|Runtime|Index|Recursion|Decode)Error$|^cv2\.error$'
  within: 'in DataLoader worker process|torch/utils/data/_utils/fetch\.py'
- name: missing-sample
  library: Python
  class: data_error
  match: '(?i)No such file or directory: .*\.(jpe?g|png|tiff?|webp|bmp|wav|flac|mp[34]|avi|pcd(\.bin)?|nii(\.gz)?|dcm)\W*$'
- name: file-race
  library: Python
  class: unknown
  type: '(OS|FileExists|FileNotFound)Error$'
  match: '\[Errno (17|39)\]|\[Errno 2\] .*( -> |/\.triton/|/torchinductor_)'
  advice: >-
    Several processes may have made, moved or removed this path at once. Leave that to one rank, or pass
    exist_ok=True; if it is a cache, give each node its own.
- name: changed-in-place
  library: torch
  class: user_error
  type: '.'
  match: 'modified by an inplace operation'
  advice: >-
    A tensor that backward needs was changed in place; torch.autograd.set_detect_anomaly(True) shows which.
    If it happens only under DDP, with BatchNorm and two forward passes before one backward, pass
    broadcast_buffers=False or convert the model to SyncBatchNorm.
- name: internal-assert
  library: torch
  class: unknown
  type: '.'
  match: 'INTERNAL ASSERT FAILED'
  advice: One of torch's internal checks failed. Restart once; if it repeats, try another version of torch.
- name: probability-range
  library: torch
  class: user_error
  type: '.'
  match: 'all elements of (input|target) should be between 0 and 1'
  advice: Binary cross-entropy got a NaN or a value outside [0, 1]. For logits, use BCEWithLogitsLoss.
- name: tensor-shape
  library: torch
  class: user_error
  type: '.'
  match: '(?i:(size|shape|dimension)s? mismatch|mismatch in shape|(sizes?|shapes?|dimensions?)\b.*(must|should|does not|doesn.t|do not|don.t) (match|be (equal|the same)))|shapes cannot be multiplied|is invalid for input of size|expected input.* to have \d+ channels|Given (normalized_shape|input size|groups|transposed)=?|[Ee]xpected \S*\d-?(D|dimensional)|must be a (\dD tensor|matrix)|must have (the )?same (number of dimensions|reduction dim)|Expected (size for first two dimensions|hidden.* size|target size|weight to be)|running_mean should contain|Kernel size can.t be greater|Output size is too small|view size is not compatible|number of (dims|dimensions|sizes|repeat dims)|cannot reshape tensor|cannot be broadcast|[Tt]ensor with \d+ elements cannot be converted|Boolean value of Tensor with|target tensor expected|only batches of spatial targets|stack expects|expected a non-empty list of Tensors|zero-dimensional tensor|split_with_sizes expects|selected index k out of range|input\.size\(-1\) must be equal|Padding size should be less|weight tensor should be defined|Expected reduction dim|with negative dimension|einsum\(\): '
  advice: The shapes of these tensors do not fit. Compare them with the model's sizes, at the line shown.
- name: tensor-type
  library: torch
  class: user_error
  type: '.'
  match: '[Ee]xpected (object of )?(scalar type|dtype|backend|device type)|Found dtype \w+ but expected|(have|be) the same (dtype|type)|Input type \(.*should be the same|not implemented for .\w+.$|can.t be cast to the desired output type|to have one of the following scalar types|Expected all tensors to be on the same device|indices should be either on cpu|[Cc]ould not infer (output )?dtype|(?i:expected .{0,40}\b(d?type|device)\b.* but (got|found)|dtype must be)|cannot be converted to type \S+ without overflow|are unsafe to autocast|cannot pin .torch|is not on the expected device|Expected a .\w+. device type for generator|Invalid device string|device type at start of device string|Tensors must be (CUDA|contiguous)|No backend type associated with device|Cannot copy out of meta tensor|on meta tensors|mixed torch\.Tensor and DTensor|dtypes? (must )?match'
  advice: A tensor has the wrong dtype or is on the wrong device. Convert or move it, at the line shown.
- name: torch-misuse
  library: torch
  class: user_error
  type: '.'
  match: 'does not require grad|backward through the graph a second time|grad can be implicitly created only|leaf Variable that requires grad|is a view and is being modified inplace|appears to not have been used in the graph|on (Tensor|Variable) that requires grad|Inference tensors cannot be saved|Inplace update to inference tensor|support the deepcopy protocol|in loading state_dict for|(Missing|Unexpected) key\(s\) in state_dict|Missing key in checkpoint state_dict|No inf checks were recorded|has already been called (on this optimizer )?since the last update|backward can only be called in training mode|does not have a deterministic implementation|Default process group (has not been|is not) initialized|initialize the default process group twice|DistributedDataParallel is not needed when|DDP expects same model across all ranks|Cannot re-initialize CUDA in forked subprocess|finished its bootstrapping phase|An attempt has been made to start a new process|context has already been set|must call wandb\.init|Parent directory .* does not exist|torch\.utils\.checkpoint: |Unrecognized CachingAllocator option|changed size during iteration|mutated during iteration'
- name: untraceable
  library: torch.compile
  class: user_error
  type: '_dynamo\.exc\.(TorchRuntimeError|Unsupported|UserError|\w*RecompileLimit\w*)$'
  advice: torch.compile could not trace this line. Run without it to see whether the line itself is wrong.
- name: rejected-config
  library: Hydra, OmegaConf, PyYAML, pydantic, Lightning, DeepSpeed, absl, click, huggingface_hub
  class: user_error
  type: '(Config|Validation|Argument|Usage|Flag|Interpolation)\w*(Error|Exception)$|MisconfigurationException$|^(omegaconf|hydra|yaml|gin|einops|jsonargparse)\.|ZeRORuntimeException$'
  advice: A setting or an argument was rejected. Correct the one that the error names.
- name: wrong-path
  library: Python, transformers, datasets
  class: user_error
  type: '.'
  match: '(FileNotFound|IsADirectory|NotADirectory|Permission|DatasetNotFound)Error\b|No such file or directory|does not appear to have a file named|[Nn]o file named |Can.t load (the )?\w+ (for|of) |(File|Directory|[Ff]older|[Pp]ath|Dataset) .*(not found|does not exist)'
  advice: A path does not exist or may not be used. Check it, the working directory, and that its disk is mounted.
- name: closed-file
  library: Python
  class: unknown
  type: '^ValueError$'
  match: 'closed file|Pool not running|Queue .* is closed'
  advice: Something was used after it had been closed, which often follows another failure. Look further up the log.
- name: library-assertion
  library: Python
  class: unknown
  match: '^AssertionError$'
  raised_in: '(site|dist)-packages/'
  advice: A library's check failed without a message. Restart once; if it repeats, read the line that asserts.
- name: bare-assertion
  library: Python
  class: user_error
  type: '^AssertionError$'
  match: '^AssertionError$'
  advice: &own The script's own check failed. Put right what the line shown tests for.
# Further lines of an exception's message may overrule a signature for Python that has no `match`.
- name: programming-error
  library: Python
  class: user_error
  type: '(^|\.)(Name|UnboundLocal|Attribute|Type|Key|Lookup|Index|Axis|Syntax|Indentation|Tab|ZeroDivision|NotImplemented|Recursion|Pickling|UnicodeEncode|_UFunc\w+)Error$|^(StopIteration|re\.(error|PatternError))$'
- name: passing-fault
  library: Python
  class: unknown
  type: '(Timeout|Connection|BlockingIO|Interrupted)\w*(Error|Exception|Expired)?$|\.timeout$|gaierror$'
  advice: Something that the run waited for did not answer. Restart it; if that repeats, check what this line calls.
- name: own-check
  library: Python
  class: user_error
  own_line: '(^|: )(assert|raise)\b'
  advice: *own
# torch has thousands of checks on arguments. Nearly all name a part of a tensor, and what it has to be.
- name: argument-check
  library: torch
  class: user_error
  type: '^RuntimeError$'
  match: '(?i)\b(tensors?|dim(ension)?s?|shapes?|dtype|(in|out)put|target|\w*mask|index|indices|padding|lengths?)\b.*\b(expect(s|ed)|must|should|has to|can only|can require|can be inferred|exceeds|not supported|but (got|size is|found))\b|\b(expect(s|ed)|inconsistent|only (supports?|applicable)|only change)\b.*\b(tensors?|dim(ension)?s?|shapes?|dtype|(in|out)put|target|index|indices|requires_grad)\b'
  advice: An operation rejected its arguments. Compare their shapes and dtypes with what the error asks for.
- name: torch-internal
  library: torch
  class: unknown
  type: 'AssertionError$'
  raised_in: 'torch/(_dynamo|_inductor|_functorch|_subclasses|fx)/|/multiprocessing/'
  advice: One of a library's internal checks failed. If it repeats, try another version, or turn torch.compile off.
- name: rejected-value
  library: Python
  class: user_error
  type: '(^|\.)(Value|Assertion)Error$'
  advice: A value was rejected. Correct the code, the setting or the data that the error names.
- name: exception
  library: Python
  class: unknown
  type: '.'
  advice: >-
    This error is not one that is known to be a bug or to pass. Restart once; if it comes back at the same place,
    fix what it names.
