"""HTTP plumbing that `serve`, `proxy` and `console` share."""
