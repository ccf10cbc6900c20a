"""Where to mark, when to hold, how long to keep warm, and the simulator. No I/O, no clock."""
