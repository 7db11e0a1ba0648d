"""The heads that choose from a vocabulary: DiffAns, the default recipe, and their classifiers."""
