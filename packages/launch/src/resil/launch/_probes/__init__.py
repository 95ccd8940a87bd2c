"""What runs beside the user's script in a worker, and reports on it to the launcher."""
