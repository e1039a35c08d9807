"""What a serving engine needs of the device: batches in buckets, paged attention and sampling."""
