"""transformers' continuous batching, with an adapter for each request."""
