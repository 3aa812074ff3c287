"""Several nodes: the leader commands one follower on each of the others."""
