"""Makes one model safe to call and to change from several threads. `turn.py` explains how."""
