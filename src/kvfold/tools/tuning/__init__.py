"""`kvfold tune`: a search for the best recipe, by measuring."""
