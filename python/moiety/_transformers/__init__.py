"""Whole models of transformers and PEFT on moiety."""
