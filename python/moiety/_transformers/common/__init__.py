"""Small helpers that the other folders share."""
