"""`topk` and `argmax`."""
