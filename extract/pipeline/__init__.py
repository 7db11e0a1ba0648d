"""Running an extraction: decoder processes, batches, devices, ranks and shards."""
