"""Every private torch call and version difference, each with its reason."""
