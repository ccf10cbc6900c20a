"""Why a request missed, where, and what it cost. No I/O, no clock."""
