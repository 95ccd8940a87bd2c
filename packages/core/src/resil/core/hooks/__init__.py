"""Ways to run our code inside the user's program: after an import, and around each step."""
