"""The wire formats, a folder for each: for logs, gateway, server and `testing` alike. No I/O."""
