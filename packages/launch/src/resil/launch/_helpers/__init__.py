"""The launcher's helper processes, which do what needs torch or must outlive the launcher."""
