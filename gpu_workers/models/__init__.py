"""One decoder. A family is a short file that says how it differs."""
