"""`accelerate`: a live model keeps its modules and parameters, and its experts run on moiety."""
