"""Turns chats and texts into token ids, in the format that the checkpoint asks for."""
