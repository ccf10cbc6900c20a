"""What tests and benchmarks share: naive references, tiny models, servers and traffic."""
