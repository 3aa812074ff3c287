"""The attempt loop, and all that it watches and steers."""
