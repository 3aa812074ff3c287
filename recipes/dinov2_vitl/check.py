"""The recipe's part of the preflight: whether this interpreter can run the checkout on PYTHONPATH.

It runs where the job is submitted, so it touches no GPU. xformers is never a problem: see `fused_ops`.
"""

import platform
import sys


def problem() -> str:
    if sys.version_info < (3, 9):  # noqa: UP036
        return f"DINOv2 needs Python 3.10 or later, not {platform.python_version()}."
    import numpy
    import torch

    if torch.__version__ < (2, 0):
        return f"DINOv2 needs torch 2.0 or later, not {torch.__version__}."
    if not torch.distributed.is_available():
        return f"torch {torch.__version__} was built without torch.distributed."
    try:
        torch.from_numpy(numpy.zeros(1))
    except RuntimeError:
        return f"torch {torch.__version__} cannot use NumPy {numpy.__version__}. Install 'numpy<2'."
    try:
        import torchvision  # noqa: F401
    except (AttributeError, RuntimeError) as error:
        return f"torchvision does not match torch {torch.__version__} ({error}). Install the two together."
    try:
        import checkout

        checkout.load()
        import sharding  # noqa: F401
    except (AttributeError, ImportError, SyntaxError, TypeError) as error:
        if ".so" in str(error):  # the compute nodes may have libraries that this one lacks
            return ""
        if sys.version_info < (3, 10) and isinstance(error, (SyntaxError, TypeError)):
            return f"this checkout of DINOv2 needs Python 3.10 or later, not {platform.python_version()}."
        return f"DINOv2 cannot be imported with torch {torch.__version__} ({type(error).__name__}: {error})."
    return ""


if __name__ == "__main__":
    found = problem()
    if found:
        print("problem:", " ".join(found.split()))
