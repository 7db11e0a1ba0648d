"""Open-ended video question answering from a shared feature cache."""
