"""Makes a failing program small without losing its failure."""
