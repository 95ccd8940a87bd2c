"""Find what a loop has changed in the script's objects, and put that back."""
