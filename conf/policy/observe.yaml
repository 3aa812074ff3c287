# Diagnose, but never restart.
defaults: [default, _self_]

restart: false
