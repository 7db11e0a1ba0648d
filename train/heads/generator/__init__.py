"""The head that writes its answer with GPT-2."""
