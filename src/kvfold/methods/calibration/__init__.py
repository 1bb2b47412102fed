"""What the methods' `calibrate` hooks share, and the file that keeps their results."""
