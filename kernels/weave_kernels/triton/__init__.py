"""Triton kernels. Widths are compile-time constants and image sizes are not, so a new size compiles nothing."""
