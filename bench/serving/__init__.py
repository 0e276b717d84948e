"""Whole SGLang and vLLM engines on a GPU, for `bench/engines.py` and `tests/serving/test_whole_engines.py`."""
