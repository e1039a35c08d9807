"""Programs that keep the source in order. `make format` and `make lint` run them."""
