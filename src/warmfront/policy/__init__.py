"""Where to mark, when to hold, how long to keep warm. No I/O, no clock."""
