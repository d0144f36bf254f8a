"""Runs a user's model without changing it. Capture and verification both do."""
