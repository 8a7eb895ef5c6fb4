"""Compiles the native modules for setup.py. Nothing here is installed, or imports torch."""
