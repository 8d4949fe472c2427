"""The closed list of things that a site can be asked, and the arithmetic of each."""
