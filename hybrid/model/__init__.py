"""The model layer: tensors, cells and primitives."""
