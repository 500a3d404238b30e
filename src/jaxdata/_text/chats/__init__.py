"""Chats: their normal form, the form that each template needs, and who wrote which text."""
