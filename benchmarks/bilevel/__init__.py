"""Times one exact meta-gradient through bare `metajax.adapt`, and through PyTorch."""
