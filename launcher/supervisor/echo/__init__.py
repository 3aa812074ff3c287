"""Decides what of an attempt's logs is shown. The logs themselves keep everything. Pure.

`blocks` finds torchrun's messages and a failed rank's traceback in a log, `output_filter` takes them out of
the output as it passes, and `printouts` says which of them to show after all, once the attempt is over.
"""
