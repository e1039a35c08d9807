"""Random programs of views, writes, broadcasts, dtype changes and reads, against the CPU."""
