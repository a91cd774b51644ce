"""How long whole runs take, from the start of their process to its end."""
