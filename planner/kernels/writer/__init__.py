"""The one writer of kernel source, for OpenCL C and CUDA C."""
