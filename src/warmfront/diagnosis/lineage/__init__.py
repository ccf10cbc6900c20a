"""Which earlier request one continues."""
