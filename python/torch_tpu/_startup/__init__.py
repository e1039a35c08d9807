"""Registering the device with PyTorch, reading the settings, and opening the device."""
