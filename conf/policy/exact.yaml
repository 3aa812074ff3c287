# Restart, but never change the numerics.
defaults: [default, _self_]

numerics: false
