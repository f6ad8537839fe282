"""Read a prompt once: keep what earlier sequences computed, and resume from the longest shared prefix."""
