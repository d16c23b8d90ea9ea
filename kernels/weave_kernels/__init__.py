"""Private kernels of weave_fusion: tensors in, tensors out."""
