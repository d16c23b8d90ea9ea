"""Operators: validation, the plain definitions, registration with PyTorch, and the choice of back end."""
