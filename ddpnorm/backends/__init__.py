"""Two implementations of one interface: plain torch, and the compiled kernels."""
