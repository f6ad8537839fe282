"""Check an installation: what it has, which paths its operators take, and how fast they are."""
