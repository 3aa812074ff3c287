"""The probe: the code that runs inside the trainer to observe it, apply remedies and guard checkpoints.

`boot/` starts it in each Python process of the job, and `install` patches torch. The patches share one
`core.Probe`, which reports to the supervisor through events and a heartbeat.

- `ranks` decides whether the process is a rank, and `steps` follows its backward passes and updates.
- `stages` tells one model's training from the next, and verifies the step that each resumes from.
- `endings`, `caught` and `signals` record how the script ends.
- `model/` reads the live model, and `divergence/` ends a rank whose model is no longer finite.
- `saves/` records checkpoints, `remedies/` applies remedies, and `frameworks/` adapts to libraries.
"""
