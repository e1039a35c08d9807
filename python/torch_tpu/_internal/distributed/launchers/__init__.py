"""Google's names for preparing a launch."""
