"""From users' files to microbatches: sources, schemas, tokens, a cache, then packing or padding."""
