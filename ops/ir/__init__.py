"""The graph as data: tensors, operations, and the two primitives that others expand to."""
