"""From the command line and the YAML files to the frozen plan, and from the plan to a command."""
