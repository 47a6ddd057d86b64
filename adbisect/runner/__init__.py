"""Runs one program once, confined, and says what happened."""
