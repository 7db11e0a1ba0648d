"""Questions joined with their cached features, as the heads read them."""
