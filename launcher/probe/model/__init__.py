"""Reads the live model: its weights, its other state and its loss.

None of these reads has a side effect on training, and those made in every step never wait for the device.
"""
