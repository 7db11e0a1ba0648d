"""The one training loop, for any head."""
