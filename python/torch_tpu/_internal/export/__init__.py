"""Google's way to export."""
