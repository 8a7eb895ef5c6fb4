"""A layer's call as a function of tensors: checks, autograd, and the state that it may see."""
