"""The compiled programs that are kept on disk, or in a bucket."""
