"""transformers' language models, as the heads use them."""
