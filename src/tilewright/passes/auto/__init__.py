"""`tw.auto`: reads what a kernel does, lists the ways to tile it, and takes the one estimated fastest."""
