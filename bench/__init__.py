"""Times torchtpu beside its peers, and scores its programs for a TPU. See docs/performance.md."""
