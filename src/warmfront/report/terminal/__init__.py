"""Reports and diffs as a terminal shows them."""
