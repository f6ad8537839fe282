"""Check an installation: what it has, and which paths its operators take."""
