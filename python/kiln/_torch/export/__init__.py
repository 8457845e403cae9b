"""Turns a program of `torch.export` into a module that needs no PyTorch."""
