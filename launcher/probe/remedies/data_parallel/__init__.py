"""The parts of the remedy `ddp`, in which every rank runs a copy of a script written for one process.

`group` connects the copies and checks that they agree, `devices` gives each its own GPU, and `forward`
divides the model's forward pass among them. `side_effects` lets only rank 0 write, print and track.
"""
