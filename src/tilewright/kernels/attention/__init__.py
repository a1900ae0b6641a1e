"""Attention on [batch, heads, length, width] views, with an online softmax: no score reaches memory."""
