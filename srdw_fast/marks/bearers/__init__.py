"""Which of a model's tensors can bear marks, and which merely stand beside them."""
