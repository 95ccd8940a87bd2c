"""The checks behind the word "verified": of the set-up, of the restore and of the replay."""
