"""`python -m ddpnorm check`: watches an unmodified training script for the faults that we fix."""
