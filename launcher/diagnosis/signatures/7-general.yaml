# All other Python exceptions, classified by where they were raised.
- name: loader-exception
  library: torch
  class: data_error
  type: '(OS|IO|FileNotFound|IsADirectory|EOF|Value|Assertion|Runtime|Index|Recursion|Decode)Error$|^cv2\.error$'
  within: 'in DataLoader worker process|torch/utils/data/_utils/fetch\.py'
- name: missing-sample
  library: Python
  class: data_error
  match: '(?i)No such file or directory: .*\.(jpe?g|png|tiff?|webp|bmp|wav|flac|mp[34]|avi|pcd(\.bin)?|nii(\.gz)?|dcm)\W*$'
- name: bare-assertion
  library: Python
  class: user_error
  type: '^AssertionError$'
  match: '^AssertionError$'
- name: exception
  library: Python
  class: user_error
  type: '.'
