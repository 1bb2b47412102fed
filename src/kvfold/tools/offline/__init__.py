"""`kvfold batch`: a file of requests, on the engine or on FlexGen's block schedule."""
