"""Google's names for distributed training."""
