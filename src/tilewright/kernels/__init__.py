"""The kernel library, written in the language itself, by family. `tilewright.ops` chooses among them."""
