"""Telling the user what the device does, and for which line of their program."""
