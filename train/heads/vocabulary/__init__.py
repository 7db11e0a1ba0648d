"""What the heads that choose from a vocabulary share."""
