"""Readers of the files that users bring: texts, chats and questions."""
