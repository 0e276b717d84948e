"""`load_model`: a model for inference whose MoE blocks are `Layer`s, which own their weights."""
