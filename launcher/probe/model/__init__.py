"""Reads the live model: its weights, its other state and its loss.

No read has a side effect on training, and those that are made in every step do not wait for the device.
"""
