"""Converts chats to one form, adapts that to each template, and finds the turns in its output."""
