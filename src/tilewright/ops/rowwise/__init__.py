"""The operators that memory bounds: activations, `add`, norms, RoPE and softmax."""
