"""Stateless functions: argument checks, autograd and operator registration."""
