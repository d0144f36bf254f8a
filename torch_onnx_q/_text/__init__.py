"""These modules make text for people. Nothing here imports torch."""
