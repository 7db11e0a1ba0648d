"""The diffusion head: DiffAns, the default recipe, and their classifiers."""
