"""Computes a linear layer and the softmax over its classes in chunks of those classes."""
