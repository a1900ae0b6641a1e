"""Questions about a kernel that several passes ask. Nothing here changes the IR."""
