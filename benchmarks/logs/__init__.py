"""`report` and the console."""
