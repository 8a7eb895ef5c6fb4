"""What the modules for other frameworks share. It imports none of those frameworks itself."""
