"""The nn.Modules. They own the state, and hold no arithmetic."""
