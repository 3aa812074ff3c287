"""The recipe's part of the preflight: the two releases that are too new for ODISE and its detectron2."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

if "from torch._six " in Path("odise/engine/train_loop.py").read_text() and not find_spec("torch._six"):
    print("problem: this checkout of ODISE needs a torch before 2.0, such as 1.13.1.")

try:
    import_module("detectron2.data.transforms")
except AttributeError as error:
    if "LINEAR" in str(error):
        print("problem: this detectron2 needs a Pillow before 10. Install 'pillow<10'.")
