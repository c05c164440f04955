"""Tensors: as memory, under autograd and torch.func, and in traced or compiled graphs."""
