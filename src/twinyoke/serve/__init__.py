"""An OpenAI-compatible server, and a chat in the terminal. Only `app.py`, `guard.py` and the routes need the
extra."""
