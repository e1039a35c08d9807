"""The private modules of Google's torch-tpu that other projects import, as thin aliases."""
