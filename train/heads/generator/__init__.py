"""The head that writes its answer with a causal language model."""
