"""Turns Python functions into calls on the native builder."""
