# The config groups. Every key and its default is in launcher/config/settings.py; `launch --cfg job` shows them.
defaults:
  - policy: default
  - executor: local
  - recipe: null
  - _self_
