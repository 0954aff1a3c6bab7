"""Render a Report as text. Nothing here reads a file or decides a result."""
