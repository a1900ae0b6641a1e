"""What runs inside the processes that import a reference or a candidate. The judge imports none of it."""
