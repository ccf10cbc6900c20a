"""What people look at: the terminal report, the HTML report, the console and the playground."""
