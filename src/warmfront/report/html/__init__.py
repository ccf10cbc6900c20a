"""The HTML report, and the page builder that the console shares."""
