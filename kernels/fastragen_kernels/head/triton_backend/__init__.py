"""The head's Triton kernels. They are imported on first use, so that the package works without Triton."""
