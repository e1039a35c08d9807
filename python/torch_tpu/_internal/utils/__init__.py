"""Google's helpers."""
