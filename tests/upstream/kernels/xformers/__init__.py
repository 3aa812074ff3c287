"""A stand-in for an xformers whose CUDA kernels work. See `ops`."""
