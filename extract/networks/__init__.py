"""The backbones' arithmetic, from pixels to features."""
