"""`launch check`: rehearses a night's faults on a script, and says what will protect it.

`session` ties the parts together. `stand_in` fits the plan to this machine. `sandbox` runs a function in a
process that cannot change the user's files, by way of `mounts`, `landlock` and `mirroring`. In there,
`rehearsal` supervises the attempts and returns `observations`. `judgement`, `protections` and
`remedy_outlook`, which are pure, turn those into `findings`, and `wording` lays them out.
"""
