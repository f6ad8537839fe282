"""Readers and writers of users' files: texts, chats, questions, labelled examples and matrices."""
