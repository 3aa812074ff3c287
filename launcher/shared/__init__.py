"""What the supervisor and the code inside a trainer both need: paths, events, the heartbeat."""
