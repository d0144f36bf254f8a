"""Text for people. Nothing here imports torch."""
