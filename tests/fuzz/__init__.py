"""libFuzzer on the parsers that we wrote: those in C under sanitizers, and the rest by Atheris."""
