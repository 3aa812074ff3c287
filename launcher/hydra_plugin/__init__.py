"""The Hydra launcher plugin, which `hydra_plugins/launch.py` registers.

`sweep` runs in the process that the user started: it freezes each job's configuration, launches the runs and
collects what they return. `job` runs in each rank, where it gives the application that configuration.
"""
