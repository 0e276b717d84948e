"""Replays the decode step of `generate` from a CUDA graph. Start at loop.py."""
