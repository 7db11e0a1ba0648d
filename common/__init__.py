"""Records, data set readers and helpers that every other package uses."""
