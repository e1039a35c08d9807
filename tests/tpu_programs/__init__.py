"""Has the newest jaxlib read the programs that a TPU would get, for want of libtpu to do so."""
